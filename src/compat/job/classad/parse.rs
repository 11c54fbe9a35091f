//! The syntax of expressions. Nested records are left out.

use std::str::FromStr;

use super::{CHOICE, Expr, FALLBACK, LIST, SUBSCRIPT, Scope, Value, functions};
use crate::model::{Invalid, invalid};

const DEEPEST: usize = 40;
/// From the loosest to the tightest.
const RANKS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["=?=", "=!=", "==", "!=", "isnt", "is"],
    &["<=", ">=", "<", ">"],
    &["<<", ">>>", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

impl FromStr for Expr {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let mut parser = Parser { rest: text.trim(), depth: 0 };
        let expression = parser.expression()?;
        if parser.rest.is_empty() { Ok(expression) } else { Err(parser.unexpected()) }
    }
}

impl<'a> Parser<'a> {
    fn unexpected(&self) -> Invalid {
        Invalid(match self.rest {
            "" => "the expression ends too soon".into(),
            rest => format!("the expression cannot go on with {:?}", rest.chars().take(20).collect::<String>()),
        })
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.rest = rest.trim_start();
        taken
    }

    fn take(&mut self, symbol: &str) -> bool {
        self.rest.starts_with(symbol).then(|| self.advance(symbol.len())).is_some()
    }

    fn expect(&mut self, symbol: &str) -> Result<(), Invalid> {
        if self.take(symbol) { Ok(()) } else { Err(self.unexpected()) }
    }

    fn descend(&mut self) -> Result<(), Invalid> {
        self.depth += 1;
        if self.depth > DEEPEST {
            invalid!("an expression may be nested {DEEPEST} deep at most");
        }
        Ok(())
    }

    fn expression(&mut self) -> Result<Expr, Invalid> {
        self.descend()?;
        let mut whole = self.chain(0)?;
        if self.take("?") {
            let yes = self.expression()?;
            self.expect(":")?;
            whole = Expr::Call(CHOICE.into(), vec![whole, yes, self.expression()?]);
        }
        self.depth -= 1;
        Ok(whole)
    }

    /// The longest that the rest begins with, and its rank.
    fn operator(&self) -> Option<(usize, &'static str)> {
        let is_next = |symbol: &str| {
            let Some((start, after)) = self.rest.split_at_checked(symbol.len()) else { return false };
            start.eq_ignore_ascii_case(symbol) && !(symbol.starts_with('i') && after.starts_with(is_in_name))
        };
        let all =
            RANKS.iter().enumerate().flat_map(|(rank, symbols)| symbols.iter().map(move |symbol| (rank, *symbol)));
        all.filter(|(_, symbol)| is_next(symbol)).max_by_key(|(_, symbol)| symbol.len())
    }

    /// Of operators of this rank or tighter.
    fn chain(&mut self, least: usize) -> Result<Expr, Invalid> {
        let mut whole = self.unary()?;
        while let Some((rank, _)) = self.operator().filter(|(rank, _)| *rank >= least) {
            let mut rest = Vec::new();
            while let Some((_, symbol)) = self.operator().filter(|(own, _)| *own == rank) {
                self.advance(symbol.len());
                rest.push((symbol, self.chain(rank + 1)?));
            }
            whole = Expr::Chain(whole.into(), rest);
        }
        Ok(whole)
    }

    fn unary(&mut self) -> Result<Expr, Invalid> {
        let (depth, operator) = (self.depth, ["!", "-", "+", "~"].into_iter().find(|symbol| self.take(symbol)));
        let mut whole = match operator {
            Some(operator) => self.descend().and_then(|()| Ok(Expr::Unary(operator, self.unary()?.into())))?,
            None => self.atom()?,
        };
        while self.take("[") {
            self.descend()?;
            whole = Expr::Call(SUBSCRIPT.into(), vec![whole, self.expression()?]);
            self.expect("]")?;
        }
        // It binds as tightly as a subscript.
        if self.take("?:") {
            self.descend()?;
            whole = Expr::Call(FALLBACK.into(), vec![whole, self.unary()?]);
        }
        self.depth = depth;
        Ok(whole)
    }

    fn items(&mut self, close: &str) -> Result<Vec<Expr>, Invalid> {
        let mut items = Vec::new();
        while !self.take(close) {
            items.first().map(|_| self.expect(",")).transpose()?;
            items.push(self.expression()?);
        }
        Ok(items)
    }

    fn word(&mut self) -> Result<&'a str, Invalid> {
        match self.rest.find(|c| !is_in_name(c)).unwrap_or(self.rest.len()) {
            0 => Err(self.unexpected()),
            length => Ok(self.advance(length)),
        }
    }

    fn atom(&mut self) -> Result<Expr, Invalid> {
        if self.take("(") {
            let inner = self.expression()?;
            return self.expect(")").map(|()| Expr::Parenthesised(inner.into()));
        } else if self.take("{") {
            return Ok(Expr::Call(LIST.into(), self.items("}")?));
        } else if self.rest.starts_with('"') {
            return self.text();
        } else if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            return self.number();
        }
        let word = self.word()?;
        Ok(match word.to_ascii_lowercase().as_str() {
            "true" => true.into(),
            "false" => false.into(),
            "undefined" => Value::Undefined.into(),
            "error" => Value::Error.into(),
            "my" if self.take(".") => Expr::Name(Scope::My, self.word()?.into()),
            "target" if self.take(".") => Expr::Name(Scope::Target, self.word()?.into()),
            known if functions::exists(known) && self.take("(") => Expr::Call(word.into(), self.items(")")?),
            _ if self.rest.starts_with('(') => invalid!("the function {word} is not supported by dunlin"),
            _ => Expr::Name(Scope::Any, word.into()),
        })
    }

    fn number(&mut self) -> Result<Expr, Invalid> {
        let bytes = self.rest.as_bytes();
        let belongs = |at: &usize| match bytes[*at] {
            b'+' | b'-' => bytes[at - 1].eq_ignore_ascii_case(&b'e'),
            byte => byte.is_ascii_alphanumeric() || byte == b'.',
        };
        let text = &self.rest[..(0..bytes.len()).take_while(belongs).count()];
        let number = text.parse::<i64>().map(Expr::from).or_else(|_| text.parse::<f64>().map(Expr::from));
        number.map_err(|_| self.unexpected()).inspect(|_| _ = self.advance(text.len()))
    }

    fn text(&mut self) -> Result<Expr, Invalid> {
        let (mut text, mut letters) = (String::new(), self.rest.char_indices().skip(1));
        while let Some((at, letter)) = letters.next() {
            match (letter, (letter == '\\').then(|| letters.next()).flatten()) {
                ('"', _) => {
                    self.advance(at + 1);
                    return Ok(text.into());
                }
                (_, Some((_, 'n'))) => text.push('\n'),
                (_, Some((_, 't'))) => text.push('\t'),
                (_, Some((_, escaped @ ('"' | '\\' | '\'')))) => text.push(escaped),
                // As in a regular expression.
                (_, other) => text.extend([letter].into_iter().chain(other.map(|(_, next)| next))),
            }
        }
        invalid!("a quote is not closed")
    }
}
