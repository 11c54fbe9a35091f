//! Whether two sweeps have the same samples in the same rows. `--after-each` pairs tasks by index, so otherwise a sample's
//! second step would follow another sample's first.
//!
//! Columns of the same name are compared. If there are none, as between lists, some two columns must agree. File names agree
//! if they differ only in what all rows share, as `raw/A_R1.fq` and `aligned/A.bam` do.

use std::collections::HashSet;

use super::sweep::{Sweep, cells};
use super::text::OsText;
use super::{Invalid, invalid};

/// Without shared names, this many columns of each side are tried against each other.
const COLUMNS_TRIED: usize = 4;
/// Whether a column's values are all different is judged by this many rows, to bound the memory that it takes.
const ROWS_FOR_DISTINCTNESS: usize = 100_000;

/// Is given each paired task's index, its parent's row and its own row.
pub type Visit<'a> = &'a mut dyn FnMut(u32, &OsText, &OsText);

/// What all values of a column begin and end with.
#[derive(Default)]
struct Affixes {
    shared: Option<(Vec<u8>, Vec<u8>)>,
    has_file_names: bool,
}

impl Affixes {
    fn add(&mut self, value: &[u8]) {
        let extension = value.rsplit(|byte| *byte == b'.').next().filter(|last| last.len() < value.len());
        self.has_file_names |=
            value.contains(&b'/') || extension.is_some_and(|last| last.first().is_some_and(u8::is_ascii_alphabetic));
        let (prefix, suffix) = self.shared.get_or_insert_with(|| (value.into(), value.into()));
        prefix.truncate(prefix.iter().zip(value).take_while(|(one, other)| one == other).count());
        let kept = suffix.iter().rev().zip(value.iter().rev()).take_while(|(one, other)| one == other).count();
        suffix.drain(..suffix.len() - kept);
    }

    /// The value without them. They are cut between words only, so that `S1` and `T1` stay different.
    fn strip<'a>(&self, value: &'a [u8]) -> &'a [u8] {
        let Some((prefix, suffix)) = &self.shared else { return value };
        let start = prefix.iter().rposition(u8::is_ascii_punctuation).map_or(0, |at| at + 1);
        let end = value.len() - suffix.iter().position(u8::is_ascii_punctuation).map_or(0, |at| suffix.len() - at);
        if prefix.len() == value.len() && suffix.len() == value.len() { b"" } else { &value[start.min(end)..end] }
    }
}

/// One column of the parent beside one of the job.
#[derive(Default)]
struct Comparison {
    columns: [usize; 2],
    affixes: [Affixes; 2],
    /// The first task whose two values differ, with those.
    difference: Option<(u32, [OsText; 2])>,
    /// The sum of the hashes of each side's values. Equal sums mean the same values, in whatever order.
    sums: [u64; 2],
    seen: HashSet<u64>,
    has_repeats: bool,
    /// Some value is not just its row's number.
    has_names: bool,
}

impl Comparison {
    fn add(&mut self, index: u32, values: [&[u8]; 2], tracks_distinctness: bool) {
        let are_files = self.affixes.iter().any(|affixes| affixes.has_file_names);
        let names = if are_files { [0, 1].map(|side| self.affixes[side].strip(values[side])) } else { values };
        if names[0] != names[1] && values[0] != values[1] && self.difference.is_none() {
            self.difference = Some((index, values.map(|value| OsText(value.into()))));
        }
        let hashes = names.map(|name| std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, name));
        self.sums = [0, 1].map(|side| self.sums[side].wrapping_add(hashes[side]));
        if tracks_distinctness && self.seen.len() < ROWS_FOR_DISTINCTNESS {
            self.has_repeats |= !self.seen.insert(hashes[0]);
            self.has_names =
                self.has_names || ![index, index - 1].iter().any(|own| values[0] == own.to_string().as_bytes());
        }
    }

    fn identifies_samples(&self) -> bool {
        self.difference.is_none() && self.has_names && !self.has_repeats
    }

    fn is_reordered(&self) -> bool {
        self.difference.is_some() && self.sums[0] == self.sums[1]
    }
}

/// `each_pair` goes through the paired rows, and is called twice.
pub fn check<E: From<Invalid>>(
    parent: &Sweep,
    own: &Sweep,
    parent_name: &str,
    mut each_pair: impl FnMut(Visit) -> Result<(), E>,
) -> Result<(), E> {
    let named = parent.columns.iter().zip(0..).filter(|_| !own.columns.is_empty());
    let mut pairs: Vec<[usize; 2]> = named.filter_map(|(name, at)| Some([at, own.column(name.as_bytes())?])).collect();
    let has_shared_names = !pairs.is_empty();
    if !has_shared_names {
        let first = |sweep: &Sweep| 0..sweep.columns.len().clamp(1, COLUMNS_TRIED);
        pairs = first(parent).flat_map(|one| first(own).map(move |other| [one, other])).collect();
    }
    let mut comparisons = Vec::from_iter(pairs.into_iter().map(|columns| Comparison { columns, ..Default::default() }));
    for is_comparing in [false, true] {
        each_pair(&mut |index, parent_row, own_row| {
            let rows = [parent_row, own_row].map(|row| Vec::from_iter(cells(row)));
            for (at, comparison) in comparisons.iter_mut().enumerate() {
                let values = [0, 1].map(|side| rows[side].get(comparison.columns[side]).copied().unwrap_or_default());
                if is_comparing {
                    comparison.add(index, values, at < COLUMNS_TRIED * COLUMNS_TRIED);
                } else {
                    comparison.affixes.iter_mut().zip(values).for_each(|(affixes, value)| affixes.add(value));
                }
            }
        })?;
    }
    Ok(judge(&comparisons, has_shared_names, parent_name)?)
}

fn judge(comparisons: &[Comparison], has_shared_names: bool, parent_name: &str) -> Result<(), Invalid> {
    let reordered = comparisons.iter().find(|comparison| comparison.is_reordered());
    // Beside a column that names the samples, others may differ, as the memory of two steps does.
    let is_vouched_for = reordered.is_none()
        && comparisons
            .iter()
            .any(|one| if has_shared_names { one.identifies_samples() } else { one.difference.is_none() });
    let difference = reordered.into_iter().chain(comparisons).find_map(|comparison| comparison.difference.as_ref());
    match difference {
        Some((index, [theirs, own])) if !is_vouched_for => invalid!(
            "--after-each pairs tasks by row, but row {index} is {:?} in {parent_name} and {:?} here; give both sweeps \
             the same samples in the same order, in a column of the same name, and rename any other that differs",
            theirs.to_string(),
            own.to_string()
        ),
        _ => Ok(()),
    }
}
