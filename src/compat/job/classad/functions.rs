//! The functions of expressions.

use std::cmp::Ordering;

use super::Value::{self, Bool, Error, Int, List, Real, Text, Undefined};
use super::evaluate::{arithmetic, compare};
use crate::model::time::Timestamp;

const NAMES: &str = "ifthenelse isundefined iserror isstring isinteger isreal isboolean islist int real string floor ceiling round pow \
    quantize min max sum size member strcat join split substr tolower toupper strcmp stricmp regexp stringlistmember \
    stringlistimember stringlistsize time";
/// So that no requirement is slow to match.
const REGEX_BYTES: usize = 64 << 10;
const MATCHED_BYTES: usize = 4 << 10;

pub fn exists(name: &str) -> bool {
    NAMES.split_ascii_whitespace().any(|known| known == name)
}

fn as_number(value: &Value) -> Option<f64> {
    if let Text(text) = value { text.trim().parse().ok() } else { value.number() }
}

fn as_text(value: &Value) -> Option<String> {
    (!matches!(value, Undefined | Error)).then(|| value.plain())
}

fn words<'a>(list: &'a str, separators: &'a [Value]) -> impl Iterator<Item = &'a str> {
    let separators = if let [Text(own)] = separators { own } else { ", \t" };
    list.split(|c| separators.contains(c)).map(str::trim).filter(|word| !word.is_empty())
}

fn sign(order: Ordering) -> Value {
    Int(order as i64)
}

/// None if it takes no such arguments.
pub fn call(name: &str, arguments: &[Value]) -> Option<Value> {
    Some(match (name, arguments) {
        ("isundefined", [value]) => Bool(*value == Undefined),
        ("iserror", [value]) => Bool(*value == Error),
        ("isstring", [value]) => Bool(matches!(value, Text(_))),
        ("isinteger", [value]) => Bool(matches!(value, Int(_))),
        ("isreal", [value]) => Bool(matches!(value, Real(_))),
        ("isboolean", [value]) => Bool(matches!(value, Bool(_))),
        ("islist", [value]) => Bool(matches!(value, List(_))),
        ("int" | "floor" | "ceiling" | "round", [Int(number)]) => Int(*number),
        ("int", [value]) => Int(as_number(value)? as i64),
        ("floor" | "ceiling" | "round", [Undefined]) | ("quantize", [Undefined, _] | [_, Undefined]) => Error,
        ("floor", [value]) => Int(libm::floor(as_number(value)?) as i64),
        ("ceiling", [value]) => Int(libm::ceil(as_number(value)?) as i64),
        ("round", [value]) => Int(libm::rint(as_number(value)?) as i64),
        ("real", [value]) => Real(as_number(value)?),
        ("string", [value]) => Text(as_text(value)?),
        ("pow", [Int(base), Int(power @ 0..)]) => Int(base.checked_pow((*power).try_into().ok()?)?),
        ("pow", [base, power]) => Real(libm::pow(base.number()?, power.number()?)),
        ("quantize", [value, List(steps)]) => match steps.iter().find(|step| step.number() >= value.number()) {
            Some(step) => step.clone(),
            None => call(name, &[value.clone(), steps.last()?.clone()])?,
        },
        ("quantize", [value, step]) if step.number() == Some(0.0) => value.number().map(|_| value.clone())?,
        ("quantize", [value, step]) => {
            arithmetic("*", &Int(libm::ceil(value.number()? / step.number()?) as i64), step)?
        }
        ("min" | "max" | "sum", [List(items)]) => {
            let mut numbers = items.iter().filter(|item| **item != Undefined).cloned();
            let Some(first) = numbers.next() else { return Some(if name == "sum" { Int(0) } else { Undefined }) };
            let result = numbers.try_fold(first.number().map(|_| first.clone())?, |kept, next| match name {
                "sum" => arithmetic("+", &kept, &next),
                _ => Some(if compare(&next, &kept)?.is_lt() == (name == "min") { next } else { kept }),
            })?;
            if items.iter().any(|item| matches!(item, Real(_))) { Real(result.number()?) } else { result }
        }
        ("size", [Text(text)]) => Int(text.len() as i64),
        ("size", [List(items)]) => Int(items.len() as i64),
        ("member", [value, List(items)]) if as_text(value).is_some() => {
            Bool(items.iter().any(|item| compare(item, value) == Some(Ordering::Equal)))
        }
        ("strcat", parts) => Text(parts.iter().map(as_text).collect::<Option<String>>()?),
        ("join", [Text(glue), List(parts)]) => join(glue, parts)?,
        ("join", [Text(glue), parts @ ..]) => join(glue, parts)?,
        ("split", [Text(list), separators @ ..]) => {
            List(words(list, separators).map(|word| Text(word.into())).collect())
        }
        ("substr", [Text(text), Int(from), length @ ..]) => {
            let length = match length {
                [] => None,
                [Int(length)] => Some(*length),
                _ => return None,
            };
            Text(substring(text, *from, length))
        }
        ("tolower", [value]) => Text(as_text(value)?.to_ascii_lowercase()),
        ("toupper", [value]) => Text(as_text(value)?.to_ascii_uppercase()),
        ("strcmp", [one, other]) => sign(as_text(one)?.cmp(&as_text(other)?)),
        ("stricmp", [one, other]) => sign(compare(&Text(as_text(one)?), &Text(as_text(other)?))?),
        ("regexp", [Text(pattern), Text(text), options @ ..]) if text.len() <= MATCHED_BYTES => {
            let any_case = matches!(options, [Text(letters)] if letters.contains(['i', 'I']));
            Bool(
                regex_lite::RegexBuilder::new(pattern)
                    .case_insensitive(any_case)
                    .size_limit(REGEX_BYTES)
                    .build()
                    .ok()?
                    .is_match(text),
            )
        }
        ("stringlistmember", [Text(word), Text(list), separators @ ..]) => {
            Bool(words(list, separators).any(|own| own == word))
        }
        ("stringlistimember", [Text(word), Text(list), separators @ ..]) => {
            Bool(words(list, separators).any(|own| own.eq_ignore_ascii_case(word)))
        }
        ("stringlistsize", [Text(list), separators @ ..]) => Int(words(list, separators).count() as i64),
        ("time", []) => Int(Timestamp::now().to_jiff().as_second()),
        _ => return None,
    })
}

fn join(glue: &str, parts: &[Value]) -> Option<Value> {
    let parts = parts.iter().filter(|part| **part != Undefined).map(as_text).collect::<Option<Vec<_>>>()?;
    (glue.len() * parts.len() <= REGEX_BYTES).then(|| Text(parts.join(glue)))
}

/// A negative number counts from the end.
pub fn substring(text: &str, from: i64, length: Option<i64>) -> String {
    let size = text.len() as i64;
    let start = if from < 0 { size + from } else { from }.clamp(0, size);
    let end = length.map_or(size, |length| if length < 0 { size + length } else { start.saturating_add(length) });
    String::from_utf8_lossy(&text.as_bytes()[start as usize..end.clamp(start, size) as usize]).into()
}
