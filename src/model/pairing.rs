//! Whether two sweeps have the same samples in the same rows. `--after-each` pairs tasks by index, so otherwise a sample's
//! second step would follow another sample's first.
//!
//! The columns that agree in every row must together tell the rows apart, and no column may contradict them. A file's name
//! agrees with a name that is a part of it, as `raw/A_S1_R1.fq` does with `A` and with `out/A.bam`.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::sweep::{Sweep, cells, column_key};
use super::text::OsText;
use super::{Invalid, invalid};

/// Besides the columns of the same name, this many of each side's first are tried against each other.
const COLUMNS_TRIED: usize = 4;
/// Whether rows can be told apart is judged by this many of them, to bound the memory that it takes.
const ROWS_FOR_DISTINCTNESS: usize = 1_000_000;

/// Is given each paired task's index, its parent's row and its own row.
pub type Visit<'a> = &'a mut dyn FnMut(u32, &OsText, &OsText);

/// Of a file, its name without folders and extensions. Any other value is its own name.
fn name_of(value: &[u8]) -> &[u8] {
    let last = value.rsplit(|byte| *byte == b'/').find(|part| !part.is_empty()).unwrap_or(value);
    let extension = last.windows(2).position(|pair| pair[0] == b'.' && pair[1].is_ascii_alphabetic());
    &last[..extension.unwrap_or(last.len())]
}

/// The sample's name, if both values are of one sample.
fn common_name<'a>(one: &'a [u8], other: &'a [u8]) -> Option<&'a [u8]> {
    let is_word_of = |name: &[u8], file: &[u8]| {
        let is_border = |byte: Option<&u8>| byte.is_none_or(u8::is_ascii_punctuation);
        let mut places = memchr::memmem::find_iter(file, name);
        name_of(file) != file && places.any(|at| is_border(file[..at].last()) && is_border(file.get(at + name.len())))
    };
    // Files that are named alike may tell their samples by their folders, as `A/reads.fq` and `A/reads.bam` do.
    let [one_folder, other_folder] = [one, other].map(|path| path.rsplitn(3, |byte| *byte == b'/').nth(1));
    if one == other || (one_folder.is_some() && one_folder == other_folder && name_of(one) == name_of(other)) {
        return Some(one);
    }
    let mut candidates = [(name_of(one), other), (name_of(other), one)].into_iter();
    candidates.find(|(name, file)| !name.is_empty() && is_word_of(name, file)).map(|(name, _)| name)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// One column of the parent beside one of the job.
#[derive(Default)]
struct Comparison {
    columns: [usize; 2],
    have_one_name: bool,
    /// By its place or its name, the column is the one that says which sample a row is.
    names_samples: bool,
    /// The first task whose two values do not agree, with those.
    difference: Option<(u32, [OsText; 2])>,
    /// The same, of the first whose values are not equal.
    inequality: Option<(u32, [OsText; 2])>,
    /// The sum of the hashes of each side's names. Equal sums mean the same names, in whatever order.
    sums: [u64; 2],
    first_hashes: Option<[u64; 2]>,
    varies: bool,
    /// Some value does not begin with a digit, as numbers, sizes and durations do.
    has_text: bool,
}

impl Comparison {
    fn values<'a>(&self, rows: &[Vec<&'a [u8]>; 2]) -> [&'a [u8]; 2] {
        [0, 1].map(|side| rows[side].get(self.columns[side]).copied().unwrap_or_default())
    }

    fn add(&mut self, index: u32, values: [&[u8]; 2]) {
        let example = || Some((index, values.map(|value| OsText(value.into()))));
        if self.difference.is_none() && common_name(values[0], values[1]).is_none() {
            self.difference = example();
        }
        if self.inequality.is_none() && values[0] != values[1] {
            self.inequality = example();
        }
        let hashes = values.map(|value| hash(name_of(value)));
        self.sums = [0, 1].map(|side| self.sums[side].wrapping_add(hashes[side]));
        self.varies |= *self.first_hashes.get_or_insert(hashes) != hashes;
        self.has_text |= values.iter().any(|value| value.first().is_some_and(|first| !first.is_ascii_digit()));
    }

    /// A step's own settings may differ: amounts such as its memory, and a value that all of its rows have.
    fn contradicts(&self) -> bool {
        let is_setting = !self.names_samples && (!self.has_text || !self.varies);
        let is_reordered = self.has_text && self.sums[0] == self.sums[1];
        self.difference.is_some() && (is_reordered || (self.have_one_name && !is_setting))
    }
}

fn comparisons(parent: &Sweep, own: &Sweep) -> Vec<Comparison> {
    let mut all = Vec::new();
    for (at, name) in parent.columns.iter().enumerate().filter(|_| !own.columns.is_empty()) {
        if let Some(own_at) = own.column(name.as_bytes()) {
            let names_samples = at == 0 || column_key(name).split('_').any(|word| ["sample", "id"].contains(&word));
            all.push(Comparison { columns: [at, own_at], have_one_name: true, names_samples, ..Default::default() });
        }
    }
    let others = |sweep: &Sweep, side: usize| {
        let columns = 0..sweep.columns.len().max(1);
        Vec::from_iter(columns.filter(|at| all.iter().all(|named| named.columns[side] != *at)).take(COLUMNS_TRIED))
    };
    let (parents, owns) = (others(parent, 0), others(own, 1));
    for columns in parents.iter().flat_map(|one| owns.iter().map(|other| [*one, *other])) {
        all.push(Comparison { columns, ..Default::default() });
    }
    all
}

/// `each_pair` goes through the paired rows, and may be called twice.
pub fn check<E: From<Invalid>>(
    parent: &Sweep,
    own: &Sweep,
    parent_name: &str,
    mut each_pair: impl FnMut(Visit) -> Result<(), E>,
) -> Result<(), E> {
    let mut comparisons = comparisons(parent, own);
    each_pair(&mut |index, parent_row, own_row| {
        let rows = [parent_row, own_row].map(|row| Vec::from_iter(cells(row)));
        comparisons.iter_mut().for_each(|comparison| comparison.add(index, comparison.values(&rows)));
    })?;
    let (agreeing, differing): (Vec<_>, Vec<_>) = comparisons.iter().partition(|one| one.difference.is_none());
    let contradiction = differing.iter().find(|comparison| comparison.contradicts());
    let difference = contradiction.or(differing.first()).and_then(|one| one.difference.as_ref());
    let Some((index, values)) = difference.or(agreeing.iter().find_map(|one| one.inequality.as_ref())) else {
        return Ok(());
    };
    let mut are_the_same = contradiction.is_none() && !agreeing.is_empty();
    if are_the_same {
        // Rows that the parent has twice need not be told apart.
        let (mut parent_rows, mut samples) = (HashSet::new(), HashSet::new());
        each_pair(&mut |_, parent_row, own_row| {
            if parent_rows.len() < ROWS_FOR_DISTINCTNESS && parent_rows.insert(hash(parent_row)) {
                let rows = [parent_row, own_row].map(|row| Vec::from_iter(cells(row)));
                let names = agreeing.iter().map(|one| one.values(&rows)).map(|[one, other]| common_name(one, other));
                are_the_same &= samples.insert(hash(Vec::from_iter(names)));
            }
        })?;
    }
    Ok(if are_the_same { Ok(()) } else { refuse(*index, values, parent_name) }?)
}

fn refuse(index: u32, values: &[OsText; 2], parent_name: &str) -> Result<(), Invalid> {
    let [theirs, own] = values.each_ref().map(ToString::to_string);
    invalid!(
        "--after-each pairs tasks by row, but row {index} has {theirs:?} in {parent_name} and {own:?} here; give both \
         sweeps the same samples in the same order, or if these rows do belong together, pass --pair-by-index"
    )
}
