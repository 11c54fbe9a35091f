//! Lists of node names: `n1,gpu[01-04,7]`.

use super::{Invalid, invalid, limits, whole_number};

/// What lies between the commas that are not in brackets.
pub fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |c| {
        inside = c == '[' || (inside && c != ']');
        c == ',' && !inside
    })
}

pub fn expand(list: &str) -> Result<Vec<String>, Invalid> {
    let (mut names, mut bytes) = (Vec::new(), 0);
    for pattern in patterns(list) {
        let more =
            expand_pattern(pattern.trim(), limits::NODES_PER_LIST - names.len(), limits::NODE_LIST_BYTES - bytes)?;
        bytes += more.iter().map(String::len).sum::<usize>();
        names.extend(more);
    }
    Ok(names)
}

/// The inverse, in the order given.
pub fn compress(names: &[impl AsRef<str>]) -> String {
    let numbered: Vec<(&str, &str)> = names.iter().map(|name| split_number(name.as_ref())).collect();
    let is_alike = |one: &(&str, &str), next: &(&str, &str)| one.0 == next.0 && !one.1.is_empty() && !next.1.is_empty();
    let follows = |one: &(&str, &str), next: &(&str, &str)| {
        one.1.parse::<u32>().is_ok_and(|number| format!("{:01$}", number + 1, one.1.len()) == next.1)
    };
    let range = |run: &[(&str, &str)]| {
        if let [first, .., last] = run { format!("{}-{}", first.1, last.1) } else { run[0].1.into() }
    };
    let pattern = |alike: &[(&str, &str)]| match alike {
        [(stem, digits)] => format!("{stem}{digits}"),
        _ => format!("{}[{}]", alike[0].0, alike.chunk_by(follows).map(range).collect::<Vec<_>>().join(",")),
    };
    numbered.chunk_by(is_alike).map(pattern).collect::<Vec<_>>().join(",")
}

/// So that n2 comes before n10.
pub fn sort(names: &mut [impl AsRef<str>]) {
    names.sort_by(|one, other| natural(one.as_ref()).cmp(&natural(other.as_ref())));
}

pub fn natural(name: &str) -> (&str, usize, &str) {
    let (stem, digits) = split_number(name);
    (stem, digits.len(), digits)
}

fn split_number(name: &str) -> (&str, &str) {
    name.split_at(name.len() - name.bytes().rev().take(9).take_while(u8::is_ascii_digit).count())
}

/// The limits are checked as each name is made, so a short pattern never takes much memory.
fn expand_pattern(pattern: &str, most_names: usize, most_bytes: usize) -> Result<Vec<String>, Invalid> {
    let malformed = || Invalid("name nodes as n1, n1,n2 or n[01-20]".into());
    let check_size = |name: &str, count: usize, bytes: usize| {
        if name.len() > limits::NODE_NAME_BYTES {
            invalid!("a node's name may have {} bytes at most", limits::NODE_NAME_BYTES);
        }
        if count > most_names || bytes > most_bytes {
            let mebibytes = limits::NODE_LIST_BYTES >> 20;
            invalid!("a list may name at most {} nodes, in {mebibytes} MiB of names", limits::NODES_PER_LIST);
        }
        Ok(())
    };
    let mut pieces = pattern.split('[');
    let mut names = vec![pieces.next().unwrap_or_default().to_owned()];
    check_size(&names[0], 1, names[0].len())?;
    for piece in pieces {
        let (ranges, suffix) = piece.split_once(']').ok_or_else(malformed)?;
        let (mut longer, mut bytes) = (Vec::new(), 0);
        for name in &names {
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let width = first.len().min(limits::NODE_NAME_BYTES + 1);
                let bounds =
                    whole_number::<u32>(first).zip(whole_number::<u32>(last).filter(|_| last.len() <= width + 10));
                let (first, last) = bounds.filter(|(first, last)| first <= last).ok_or_else(malformed)?;
                for number in first..=last {
                    let name = format!("{name}{number:0width$}{suffix}");
                    bytes += name.len();
                    check_size(&name, longer.len() + 1 + (last - number) as usize, bytes)?;
                    longer.push(name);
                }
            }
        }
        names = longer;
    }
    if names[0].is_empty() || names[0].contains(']') { Err(malformed()) } else { Ok(names) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressing_is_undone_by_expanding() {
        for list in ["a,n[08-10,3],b7", "n[8-11,011]", "7,n,n1", "r1n[1-2],r2n1"] {
            assert_eq!(compress(&expand(list).unwrap()), list);
        }
    }

    #[test]
    fn brackets_expand_and_keep_their_padding() {
        assert_eq!(expand("a,n[08-10,3]x").unwrap(), ["a", "n08x", "n09x", "n10x", "n3x"]);
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
        for list in ["", "a,", "n[1", "n1]", "n[]", "n[3-1]", "n[a]", "n[1-9999999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
