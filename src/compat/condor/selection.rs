//! The options of the commands that list or change, and the jobs that they select.

use std::collections::BTreeSet;
use std::io;

use super::ads::{Proc, are_common};
use super::grammar;
use crate::cli::error::{Done, Failure};
use crate::client::Client;
use crate::compat::getopt::{Grammar, Options};
use crate::compat::job::classad::Expr;
use crate::compat::rows::{self, Row};
use crate::messages::wire::compat_listing::{CompatListingQuery, Depth};
use crate::model::Invalid;
use crate::model::target::{Jobs, Target};

/// `q` is condor_q, `h` condor_history, `s` condor_status, and `c` those that change jobs.
pub const GRAMMAR: Grammar = grammar(
    "all             -  yes         c
     allusers        -  yes         q
     af*             -  yes         qhs
     autoformat*     -  af          qhs
     attributes=     -  yes         qhs
     analyze*        -  yes         q
     available       -  yes         s
     batch           -  yes         q
     better-analyze* -  analyze     q
     constraint=     -  yes
     claimed         -  yes         s
     completedsince= -  yes         h
     forcex          -  yes         c
     format==        -  yes         qhs
     forwards        -  yes         h
     help            -  yes
     held            -  yes         q
     hold            -  held        q
     idle            -  yes         q
     json            -  yes         qhs
     long            -  yes         qhs
     limit=          -  yes         qhs
     match=          -  limit       h
     nobatch         -  yes         q
     run             -  yes         q
     run             -  claimed     s
     submitter=      -  yes         q
     totals          -  yes         qs
     version         -  yes
     backwards       -  idle        h
     compact         -  idle        s
     dag             -  idle        q
     debug           -  idle
     global          -  idle        q
     reason=         -  idle        c
     startd          -  idle        s
     wide*           -  idle        qhs
     currentrun      -  no
     factory         -  no
     file=           -  no
     io              -  no
     name=           -  no
     pool=           -  no
     schedd          -  no
     since=          -  no
     userlog=        -  no
     xml             -  no",
);

/// Ids and users add up, and constraints narrow that down.
pub struct Selection {
    pub targets: Vec<Target>,
    pub users: Vec<String>,
    pub constraint: Option<Expr>,
}

pub fn constraint(options: &Options) -> Result<Option<Expr>, Invalid> {
    let each = Vec::from_iter(options.all("constraint").map(|text| format!("({text})")));
    options.all("constraint").try_for_each(|text| {
        text.parse::<Expr>().map(drop).map_err(|cause| Invalid(format!("-constraint: {cause}")))
    })?;
    (!each.is_empty()).then(|| each.join(" && ").parse()).transpose()
}

impl Selection {
    pub fn read(options: &Options, operands: &[String]) -> Result<Self, Failure> {
        // `-wide` and `-analyze` take no values, but have been given whatever followed them.
        let stray = options
            .all("wide")
            .chain(options.all("analyze"))
            .flat_map(|words| Vec::from_iter(words.split('\0').skip(1).map(String::from)));
        let (ids, users): (Vec<String>, Vec<String>) = operands
            .iter()
            .cloned()
            .chain(stray)
            .chain(options.all("submitter"))
            .partition(|word| word.starts_with(char::is_numeric));
        let parse = |id: &String| {
            let is_plain = |target: &Target| matches!(target.jobs, Jobs::Ids(first, last) if first == last);
            id.trim_end_matches('.')
                .parse()
                .ok()
                .filter(is_plain)
                .ok_or_else(|| Failure::Usage(format!("{id} is no job id")))
        };
        Ok(Self { targets: ids.iter().map(parse).collect::<Result<_, _>>()?, users, constraint: constraint(options)? })
    }

    /// Without `each_alone`, tasks that stand alike may come as one.
    pub async fn each(
        &self,
        client: &mut Client,
        mut query: CompatListingQuery,
        each_alone: bool,
        mut take: impl FnMut(Proc) -> io::Result<()>,
    ) -> Done {
        let names = self.constraint.as_ref().map_or_else(BTreeSet::new, Expr::names);
        let is_cheap = names.iter().all(|name| {
            ["clusterid", "jobstatus", "owner", "qdate", "jobbatchname", "jobprio"].contains(&name.as_str())
        });
        query.depth = if each_alone || !is_cheap { Depth::Rows } else { Depth::Ranges };
        let (expands, is_backwards) = (each_alone || !are_common(&names), query.newest_first);
        let mut offer = |proc: Proc| match &self.constraint {
            Some(constraint) if !proc.ad(Some(&names)).holds(constraint) => Ok(()),
            _ => take(proc),
        };
        let mut flush = |own: &mut Vec<Row>| {
            let mut procs = Vec::from_iter(
                own.drain(..).flat_map(|row| if expands { row.expanded().collect() } else { vec![row] }),
            );
            procs.sort_by_cached_key(Row::index);
            if is_backwards {
                procs.into_iter().rev().try_for_each(|row| offer(row.into()))
            } else {
                procs.into_iter().try_for_each(|row| offer(row.into()))
            }
        };
        let by_id = (!self.targets.is_empty() || self.users.is_empty())
            .then(|| CompatListingQuery { targets: self.targets.clone(), ..query.clone() });
        let by_user =
            (!self.users.is_empty()).then(|| CompatListingQuery { users: self.users.clone(), ..query.clone() });
        for (query, is_second) in
            [(by_id, false), (by_user, true)].into_iter().filter_map(|(query, is_second)| Some((query?, is_second)))
        {
            let mut own = Vec::<Row>::new();
            let gather = |row: Row| {
                if own.last().is_some_and(|last| last.job().id != row.job().id) {
                    flush(&mut own)?;
                }
                own.extend((is_second || !self.users.contains(&row.job().user)).then_some(row));
                Ok(())
            };
            rows::each(client, query, gather).await?;
            flush(&mut own)?;
        }
        Ok(())
    }
}
