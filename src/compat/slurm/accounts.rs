//! `sacctmgr` and `sshare`, for reading. Accounts are set in dunlin's configuration.

use std::ffi::OsString;
use std::io::Write;

use super::{accounting_format, own_name, partition_info, quiet_client, read_options, users_named};
use crate::cli::Place;
use crate::cli::error::{Done, Failure};
use crate::cli::output::stdout;
use crate::client::{Client, pick};
use crate::compat::as_text;
use crate::compat::columns::{Field, field};
use crate::compat::getopt::{Grammar, Options, split_list};
use crate::compat::job::CLUSTER_NAME;
use crate::messages::views::ShareView;
use crate::messages::wire::client::Request;

pub const SACCTMGR: Grammar = Grammar::of(
    "associations    s  yes
     help            h  yes
     noheader        n  yes
     parsable        p  yes
     parsable2       P  yes
     version         V  yes
     immediate       i  idle
     quiet           Q  idle
     readonly        r  idle
     verbose         v  idle",
);

pub const SSHARE: Grammar = Grammar::of(
    "accounts=       A  yes
     all             a  yes
     clusters=       M  yes
     format=         o  yes
     help            -  yes
     noheader        n  yes
     parsable        p  yes
     parsable2       P  yes
     user=           u  yes
     users=          -  user
     Users           U  yes
     version         V  yes
     long            l  idle
     partition       m  idle
     verbose         v  idle",
);

const WIDTHS: &str = "Share%9 NormShares%11 RawUsage%11 EffectvUsage%13 Descr%20 Org%20 QOS%20";

/// A user in an account, or an account alone.
#[derive(Default)]
struct Association {
    account: String,
    user: String,
    default_account: String,
    share: Option<ShareView>,
}

fn share(row: &Association, read: fn(&ShareView) -> f64, decimals: usize) -> String {
    format!("{:.decimals$}", row.share.as_ref().map_or(0.0, read))
}

fn weight(row: &Association) -> String {
    row.share.as_ref().map_or(1.0, |share| share.weight).to_string()
}

static FIELDS: &[Field<Association>] = &[
    field("", "Account", "Account", |row| row.account.clone()),
    field("", "User", "User", |row| row.user.clone()),
    field("", "Cluster", "Cluster", |_| CLUSTER_NAME.into()),
    field("", "DefaultAccount", "Def Acct", |row| row.default_account.clone()),
    field("", "Description", "Descr", |row| row.account.clone()),
    field("", "Organization", "Org", |row| row.account.clone()),
    field("", "Partition", "Partition", |_| String::new()),
    field("", "QOS", "QOS", |_| "normal".into()),
    field("", "Name", "Name", |_| "normal".into()),
    field("", "Share FairShare", "Share", weight),
    field("", "RawShares", "RawShares", weight),
    field("", "NormShares", "NormShares", |row| share(row, |share| share.share, 6)),
    field("", "RawUsage", "RawUsage", |row| share(row, |share| share.cpu_seconds, 0)),
    field("", "EffectvUsage NormUsage", "EffectvUsage", |row| share(row, |share| share.usage, 6)),
];

/// The caller's in full, and of other users those in which they have usage.
async fn associations(client: &mut Client) -> Result<Vec<Association>, Failure> {
    let (partition_info, mut shares) =
        (partition_info(client, false).await?, client.ask(&Request::Shares, pick!(Shares)).await?);
    let (own, default_account) = (own_name(), partition_info.own_accounts.first().cloned().unwrap_or_default());
    let mut association = |account: &String, user: Option<&String>| {
        let place =
            shares.iter().position(|share| share.account.as_ref() == Some(account) && share.user.as_ref() == user);
        let default_account = user.map(|_| default_account.clone()).unwrap_or_default();
        Association {
            account: account.clone(),
            user: user.cloned().unwrap_or_default(),
            default_account,
            share: place.map(|at| shares.remove(at)),
        }
    };
    let mut all: Vec<Association> = partition_info.accounts.iter().map(|account| association(account, None)).collect();
    all.extend(partition_info.own_accounts.iter().map(|account| association(account, Some(&own))));
    let other = |share: ShareView| {
        Some(Association {
            account: share.account.clone()?,
            user: share.user.clone()?,
            share: Some(share),
            ..Association::default()
        })
    };
    all.extend(shares.into_iter().filter_map(other));
    all.sort_by(|one, other| (&one.account, &one.user).cmp(&(&other.account, &other.user)));
    Ok(all)
}

fn print(rows: &[Association], items: &[String], widths: &str, options: &Options) -> Done {
    let (layout, mut out) = (accounting_format::layout(items, FIELDS, widths, options)?, stdout());
    accounting_format::write_header(&layout, options, &mut out)?;
    rows.iter().try_for_each(|row| layout.write_row(&mut out, row))?;
    Ok(out.flush()?)
}

pub async fn sacctmgr(place: Place, words: Vec<OsString>) -> Done {
    let (options, operands) = read_options(SACCTMGR, words)?;
    let words = as_text(&operands);
    let is = |word: &str, whole: &str| word.len() > 1 && whole.starts_with(&word.to_lowercase());
    let subjects = ["users", "accounts", "associations", "clusters", "qos"];
    let subject = words
        .get(1)
        .filter(|_| is(&words[0], "list") || is(&words[0], "show"))
        .and_then(|word| subjects.into_iter().find(|subject| is(word, subject)));
    let Some(subject) = subject else {
        return Err(Failure::Usage(format!(
            "dunlin's sacctmgr only lists {}; accounts are set in its configuration",
            subjects.join(", ")
        )));
    };
    let (mut users, mut accounts, mut items, mut with_all) =
        (Vec::new(), Vec::new(), Vec::new(), options.has("associations"));
    for word in words[2..].iter().filter(|word| !word.eq_ignore_ascii_case("where")) {
        match word.split_once('=').unwrap_or(("name", word)) {
            (_, flag) if flag.eq_ignore_ascii_case("withassoc") => with_all = true,
            (key, list) if is(key, "format") => items.extend(split_list(list)),
            (key, list) if is(key, "users") || (is(key, "names") && subject == "users") => {
                users.extend(split_list(list))
            }
            (key, list) if is(key, "accounts") || is(key, "names") => accounts.extend(split_list(list)),
            (key, _) if is(key, "clusters") => {}
            (key, _) => return Err(Failure::Usage(format!("the condition {key} is not supported by dunlin"))),
        }
    }
    let mut rows = associations(&mut quiet_client(&place)?).await?;
    rows.retain(|row| {
        (users.is_empty() || users.contains(&row.user)) && (accounts.is_empty() || accounts.contains(&row.account))
    });
    let usual = match subject {
        "users" => {
            let mut seen = std::collections::HashSet::new();
            rows.retain(|row| !row.user.is_empty() && (seen.insert(row.user.clone()) || with_all));
            if with_all { "User,DefaultAccount,Cluster,Account,Partition,Share,QOS" } else { "User,DefaultAccount" }
        }
        "accounts" if !with_all => {
            rows.dedup_by(|one, other| one.account == other.account);
            "Account,Description,Organization"
        }
        "clusters" | "qos" => {
            rows = vec![Association::default()];
            if subject == "qos" { "Name" } else { "Cluster" }
        }
        _ => "Cluster,Account,User,Partition,Share,QOS",
    };
    print(&rows, &if items.is_empty() { split_list(usual) } else { items }, WIDTHS, &options)
}

pub async fn sshare(place: Place, words: Vec<OsString>) -> Done {
    let (options, _) = read_options(SSHARE, words)?;
    let (mut users, accounts, mut rows) =
        (users_named(&options), options.list("accounts"), associations(&mut quiet_client(&place)?).await?);
    users.extend(users.is_empty().then(own_name));
    let shows_user = |user: &String| {
        if user.is_empty() { !options.has("Users") } else { options.has("all") || users.contains(user) }
    };
    rows.retain(|row| shows_user(&row.user) && (accounts.is_empty() || accounts.contains(&row.account)));
    let items = Some(options.list("format")).filter(|items| !items.is_empty());
    let items = items.unwrap_or_else(|| split_list("Account,User,RawShares,NormShares,RawUsage,EffectvUsage"));
    print(&rows, &items, &format!("Account%-20 {WIDTHS}"), &options)
}
