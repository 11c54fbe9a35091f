//! Rows that sum up those above them, as spreadsheets have at their foot. They are no tasks.

use crate::model::sweep::cells;
use crate::model::text::OsText;

/// A last row with one of these labels is a total, whatever its numbers are.
const TOTAL_LABELS: [&str; 17] = [
    "total",
    "totals",
    "grand total",
    "subtotal",
    "summe",
    "gesamt",
    "gesamtergebnis",
    "somme",
    "suma",
    "totale",
    "totaal",
    "итого",
    "合計",
    "合计",
    "总计",
    "합계",
    "σ",
];
/// These could also be values, such as the methods that a sweep compares. So the row's numbers must bear them out.
const SUMMARY_WORDS: [&str; 8] = ["total", "subtotal", "sum", "all", "overall", "mean", "average", "avg"];
/// A total is often shown rounded.
const TOLERANCE: f64 = 0.005;

#[derive(Default)]
pub struct Totals {
    /// The first row that the next total would cover, so that each row is added up once at most.
    from: usize,
}

/// With a decimal comma, commas or spaces between thousands, or a sign such as % or $.
fn number(cell: &str) -> Option<f64> {
    let bare = cell.trim_matches(|c: char| !c.is_alphanumeric() && c != '-' && c != '.');
    let bare = bare.replace(char::is_whitespace, "");
    let has_thousands = bare.contains('.') || bare.split(',').skip(1).all(|group| group.len() == 3);
    bare.replace(',', if has_thousands { "" } else { "." }).parse().ok().filter(|number: &f64| number.is_finite())
}

impl Totals {
    /// `filled` are the row's cells that are not empty, also those in a column without a name.
    pub fn is_total<'a>(
        &mut self,
        mut filled: impl Iterator<Item = &'a str>,
        row: &[&str],
        above: &[OsText],
        is_last: bool,
    ) -> bool {
        let label = filled.find(|cell| cell.contains(char::is_alphabetic)).unwrap_or_default();
        let is_first =
            row.iter().find(|cell| !cell.is_empty()).is_none_or(|first| *first == label) || !row.contains(&label);
        // Without a remark, as in `Total (n=3):`.
        let label = label.split('(').next().unwrap_or_default().trim_end_matches([':', '.', ' ']).to_lowercase();
        let lacks_values = row.len() > 1 && filled.all(|cell| cell.starts_with('='));
        let is_plain_total = TOTAL_LABELS.contains(&&*label) || (label == "sum" && lacks_values);
        if is_last && is_first && is_plain_total && !above.is_empty() {
            return true;
        }
        let is_summary_word = |word: Option<&str>| word.is_some_and(|word| SUMMARY_WORDS.contains(&word));
        let mut words = label.split(' ');
        let has_label = is_plain_total || is_summary_word(words.next()) || is_summary_word(words.next_back());
        let lacks_label = row[0].is_empty() && row.iter().all(|cell| cell.is_empty() || number(cell).is_some());
        if !has_label && !lacks_label {
            return false;
        }
        let covered = &above[std::mem::replace(&mut self.from, above.len() + 1)..];
        let (mut sums, mut varies) = (vec![0.0; row.len()], vec![false; row.len()]);
        for earlier in covered {
            for (column, cell) in cells(earlier).enumerate() {
                sums[column] += number(&String::from_utf8_lossy(cell)).unwrap_or(0.0);
                varies[column] |= cell != row[column].as_bytes();
            }
        }
        // A column that is the same in every row is its own mean.
        let adds_up = |column: usize| {
            let is_near =
                |expected: f64| number(row[column]).is_some_and(|own| (own / expected - 1.0).abs() <= TOLERANCE);
            is_near(sums[column]) || (has_label && varies[column] && is_near(sums[column] / covered.len() as f64))
        };
        covered.len() >= 2 && (0..row.len()).any(adds_up)
    }
}
