//! Rows that sum up those above them, as spreadsheets have at their foot. They are no tasks.

use crate::model::sweep::cells;
use crate::model::text::OsText;

/// A last row with one of these labels is a total, whatever its numbers are.
const TOTAL_LABELS: [&str; 11] =
    ["total", "totals", "grand total", "subtotal", "summe", "gesamt", "somme", "suma", "totale", "totaal", "σ"];
/// These could also be values, such as the methods that a sweep compares. So the row's numbers must bear them out.
const SUMMARY_WORDS: [&str; 7] = ["total", "subtotal", "sum", "all", "mean", "average", "avg"];
/// A total is often shown rounded.
const TOLERANCE: f64 = 0.005;

#[derive(Default)]
pub struct Totals {
    /// The first row that the next total would cover, so that each row is added up once at most.
    from: usize,
}

/// With a decimal comma, commas between thousands, or a sign such as % or $.
fn number(cell: &str) -> Option<f64> {
    let bare = cell.trim_matches(|c: char| !c.is_alphanumeric() && c != '-' && c != '.');
    let has_thousands = bare.contains('.') || bare.split(',').skip(1).all(|group| group.len() == 3);
    bare.replace(',', if has_thousands { "" } else { "." }).parse().ok().filter(|number: &f64| number.is_finite())
}

impl Totals {
    /// `start` is the row's first cell that is not empty, which may be in a column without a name.
    pub fn is_total(&mut self, start: &str, row: &[&str], above: &[OsText], is_last: bool) -> bool {
        let label = start.trim_end_matches([':', '.', ' ']).to_lowercase();
        if is_last && !above.is_empty() && TOTAL_LABELS.contains(&&*label) {
            return true;
        }
        let is_summary_word = |word: Option<&str>| word.is_some_and(|word| SUMMARY_WORDS.contains(&word));
        let mut words = label.split(' ');
        let has_label = is_summary_word(words.next()) || is_summary_word(words.next_back());
        let lacks_label = row[0].is_empty() && row.iter().all(|cell| cell.is_empty() || number(cell).is_some());
        if !has_label && !lacks_label {
            return false;
        }
        let covered = &above[std::mem::replace(&mut self.from, above.len() + 1)..];
        let mut sums = vec![0.0; row.len()];
        for earlier in covered {
            for (sum, cell) in sums.iter_mut().zip(cells(earlier)) {
                *sum += number(&String::from_utf8_lossy(cell)).unwrap_or(0.0);
            }
        }
        let adds_up = |(cell, sum): (&&str, f64)| {
            let is_near = |expected: f64| number(cell).is_some_and(|own| (own / expected - 1.0).abs() <= TOLERANCE);
            is_near(sum) || (has_label && is_near(sum / covered.len() as f64))
        };
        covered.len() >= 2 && row.iter().zip(sums).any(adds_up)
    }
}
