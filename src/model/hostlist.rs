//! Lists of node names: `n1,gpu[01-04,7]`.

use super::{Invalid, invalid, limits, whole_number};

pub fn expand(list: &str) -> Result<Vec<String>, Invalid> {
    let mut inside = false;
    let patterns = list.split(|c| {
        inside = c == '[' || (inside && c != ']');
        c == ',' && !inside
    });
    let mut names = Vec::new();
    for pattern in patterns {
        names.extend(expand_pattern(pattern.trim(), limits::NODES_PER_LIST - names.len())?);
    }
    Ok(names)
}

fn expand_pattern(pattern: &str, limit: usize) -> Result<Vec<String>, Invalid> {
    let malformed = || Invalid("name nodes as n1, n1,n2 or n[01-20]".into());
    let mut pieces = pattern.split('[');
    let mut names = vec![pieces.next().unwrap_or_default().to_owned()];
    for piece in pieces {
        let (ranges, suffix) = piece.split_once(']').ok_or_else(malformed)?;
        let mut longer = Vec::new();
        for name in &names {
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let width = first.len();
                let bounds = whole_number::<u32>(first).zip(whole_number::<u32>(last));
                let (first, last) = bounds.filter(|(first, last)| first <= last).ok_or_else(malformed)?;
                if longer.len() + (last - first) as usize >= limit {
                    invalid!("a list may name at most {} nodes", limits::NODES_PER_LIST);
                }
                longer.extend((first..=last).map(|number| format!("{name}{number:0width$}{suffix}")));
            }
        }
        names = longer;
    }
    if limit == 0 || names[0].is_empty() || names[0].contains(']') { Err(malformed()) } else { Ok(names) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_expand_and_keep_their_padding() {
        assert_eq!(expand("a,n[08-10,3]x").unwrap(), ["a", "n08x", "n09x", "n10x", "n3x"]);
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
        for list in ["", "a,", "n[1", "n1]", "n[]", "n[3-1]", "n[a]", "n[1-9999999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
