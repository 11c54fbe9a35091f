//! What expressions come to. Users write them and the server evaluates some, so all work is counted.

use std::cmp::Ordering;

use super::Value::{Bool, Error, Int, List, Real, Text, Undefined};
use super::{Ad, CHOICE, Expr, FALLBACK, LIST, SUBSCRIPT, Value, functions};

/// In parts of expressions, and in bytes of the values that they give.
const EFFORT: usize = 1 << 20;
const DEEPEST: usize = 200;

struct Evaluation<'a> {
    ad: &'a Ad,
    effort: usize,
    depth: usize,
}

impl Ad {
    /// `MY` and `TARGET` are both this ad. What takes too much work is an error.
    pub fn evaluate(&self, expression: &Expr) -> Value {
        let mut evaluation = Evaluation { ad: self, effort: 0, depth: 0 };
        Some(evaluation.of(expression)).filter(|_| evaluation.effort <= EFFORT).unwrap_or(Error)
    }
}

fn weight(value: &Value) -> usize {
    match value {
        Text(text) => text.len() + 1,
        List(items) => items.iter().map(weight).sum::<usize>() + 1,
        _ => 1,
    }
}

impl Evaluation<'_> {
    fn of(&mut self, expression: &Expr) -> Value {
        self.effort += if self.depth == DEEPEST { EFFORT } else { 16 };
        if self.effort > EFFORT {
            return Error;
        }
        self.depth += 1;
        let value = match expression {
            Expr::Literal(value) => value.clone(),
            Expr::Parenthesised(inner) => self.of(inner),
            Expr::Name(_, name) => self.ad.get(name).map_or(Undefined, |inner| self.of(inner)),
            Expr::Unary(operator, inner) => unary(operator, self.of(inner)),
            Expr::Chain(first, rest) => {
                let first = self.of(first);
                rest.iter().fold(first, |left, (operator, right)| self.binary(operator, left, right))
            }
            Expr::Call(name, arguments) => self.call(&name.to_ascii_lowercase(), arguments),
        };
        (self.depth, self.effort) = (self.depth - 1, self.effort + weight(&value));
        value
    }

    fn call(&mut self, name: &str, arguments: &[Expr]) -> Value {
        match (name, arguments) {
            (CHOICE | "ifthenelse", [test, yes, no]) => match self.of(test) {
                Undefined => Undefined,
                test => test.truth().map_or(Error, |holds| self.of(if holds { yes } else { no })),
            },
            (FALLBACK, [first, second]) => {
                Some(self.of(first)).filter(|value| *value != Undefined).unwrap_or_else(|| self.of(second))
            }
            (SUBSCRIPT, [list, at]) => match (self.of(list), self.of(at)) {
                (List(items), Int(at)) => {
                    usize::try_from(at).ok().and_then(|at| items.into_iter().nth(at)).unwrap_or(Error)
                }
                (one, other) => unusable(&[one, other]),
            },
            _ => {
                let values: Vec<Value> = arguments.iter().map(|argument| self.of(argument)).collect();
                if name == LIST {
                    List(values)
                } else {
                    functions::call(name, &values).unwrap_or_else(|| unusable(&values))
                }
            }
        }
    }

    fn binary(&mut self, operator: &str, left: Value, right: &Expr) -> Value {
        if let "&&" | "||" = operator {
            let logical = |value: Value| value.truth().map_or_else(|| unusable(&[value]), Bool);
            let decisive = Bool(operator == "||");
            return match logical(left) {
                left if left == decisive || left == Error => left,
                left => match logical(self.of(right)) {
                    right if right == decisive || right == Error || left != Undefined => right,
                    _ => Undefined,
                },
            };
        }
        let right = self.of(right);
        let compared = |test: fn(Ordering) -> bool| compare(&left, &right).map(|order| Bool(test(order)));
        let value = match operator {
            "=?=" | "is" => Some(Bool(left == right)),
            "=!=" | "isnt" => Some(Bool(left != right)),
            "==" => compared(Ordering::is_eq),
            "!=" => compared(Ordering::is_ne),
            "<" => compared(Ordering::is_lt),
            "<=" => compared(Ordering::is_le),
            ">" => compared(Ordering::is_gt),
            ">=" => compared(Ordering::is_ge),
            _ => arithmetic(operator, &left, &right),
        };
        value.unwrap_or_else(|| unusable(&[left, right]))
    }
}

/// The value of what cannot be worked out from these.
fn unusable(values: &[Value]) -> Value {
    if values.contains(&Undefined) && !values.contains(&Error) { Undefined } else { Error }
}

fn unary(operator: &str, value: Value) -> Value {
    match (operator, value) {
        ("!", value) => value.truth().map_or_else(|| unusable(&[value]), |holds| Bool(!holds)),
        ("-", Int(number)) => Int(number.wrapping_neg()),
        ("-", Real(number)) => Real(-number),
        ("+", number @ (Int(_) | Real(_))) => number,
        ("~", Int(number)) => Int(!number),
        (_, value) => unusable(&[value]),
    }
}

/// Text compares in any case.
pub(super) fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match (left, right, left.whole().zip(right.whole())) {
        (Text(left), Text(right), _) => Some(left.to_ascii_lowercase().cmp(&right.to_ascii_lowercase())),
        (.., Some((left, right))) => Some(left.cmp(&right)),
        _ => left.number()?.partial_cmp(&right.number()?),
    }
}

pub(super) fn arithmetic(operator: &str, left: &Value, right: &Value) -> Option<Value> {
    if let Some((one, other)) = left.whole().zip(right.whole()) {
        let are_numbers = matches!((left, right), (Int(_), Int(_)));
        return Some(Int(match operator {
            "+" => one.wrapping_add(other),
            "-" => one.wrapping_sub(other),
            "*" => one.wrapping_mul(other),
            "/" => one.checked_div(other)?,
            "%" => one.checked_rem(other)?,
            _ if !are_numbers => return None,
            "&" => one & other,
            "|" => one | other,
            "^" => one ^ other,
            "<<" => one.wrapping_shl(other as u32),
            ">>" => one.wrapping_shr(other as u32),
            _ => (one as u64).wrapping_shr(other as u32) as i64,
        }));
    }
    let (one, other) = (left.number()?, right.number()?);
    let result = match operator {
        "+" => one + other,
        "-" => one - other,
        "*" => one * other,
        "/" => one / other,
        _ => return None,
    };
    result.is_finite().then_some(Real(result))
}
