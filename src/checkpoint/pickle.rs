//! Decodes a pickle into inert data. A call is written down, never made, and nothing is imported.
//!
//! Objects live in one list and refer to each other by number, so cycles and depth cost no stack.

use super::format::Unreadable;
use crate::dtype::little_endian;

/// The number of an object.
pub(super) type Id = u32;

/// The deepest nesting of containers. Python's own pickler gives up at a few times this.
pub(super) const MAX_DEPTH: usize = 256;
// Together these keep the worst pickle under 500 MB. A tensor takes about 20 objects and 40 steps.
const MAX_OBJECTS: usize = 1 << 22;
const MAX_STEPS: usize = 12 << 20;

pub(super) enum Object<'a> {
    /// None, a float, bytes: whatever cannot name or describe a tensor.
    Other,
    Int(i64),
    Text(&'a str),
    /// A module's name and a name in it.
    Global(Id, Id),
    /// A list, tuple or set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A reference to something outside the pickle, with the tuple that describes it.
    Persistent(Id),
    Call(Box<Call>),
}

/// An object that Python would make by calling `callee` and then fill.
#[derive(Default)]
pub(super) struct Call {
    pub callee: Id,
    pub arguments: Id,
    pub state: Option<Id>,
    pub items: Vec<Id>,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
}

pub(super) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
    /// How much of the input it took.
    pub bytes: usize,
}

impl<'a> Pickle<'a> {
    pub fn decode(input: &'a [u8]) -> Result<Self, Unreadable> {
        let mut machine = Machine { input, ..Machine::default() };
        for _ in 0..MAX_STEPS {
            let at = input.len() - machine.input.len();
            match machine.step() {
                Ok(Some(root)) => {
                    return Ok(Self { objects: machine.objects, root, bytes: at + 1 });
                }
                Ok(None) => {}
                Err(reason) => {
                    let text = format!("the pickle {reason} (at its byte {at})");
                    return Err(if reason == TRUNCATED {
                        Unreadable::Truncated(text)
                    } else {
                        text.into()
                    });
                }
            }
        }
        Err(format!("the pickle {TOO_LARGE}").into())
    }

    pub fn len(&self) -> usize {
        self.objects.len()
    }

    /// What describes each of the things outside the pickle that it refers to.
    pub fn references(&self) -> impl Iterator<Item = Id> {
        self.objects.iter().filter_map(|object| match object {
            Object::Persistent(description) => Some(*description),
            _ => None,
        })
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id as usize]
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        if let Object::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Object::Int(n) = self.get(id) { usize::try_from(*n).ok() } else { None }
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        if let Object::List(items) = self.get(id) { Some(items) } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        let Object::Global(module, name) = self.get(id) else { return None };
        self.text(*module).zip(self.text(*name))
    }
}

type Step<T = ()> = Result<T, &'static str>;

const TRUNCATED: &str = "is truncated";
const MALFORMED: &str = "is malformed";
const TOO_LARGE: &str = "holds millions of objects; save the state_dict alone";

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    /// The heights of the stack at its open marks.
    marks: Vec<usize>,
    memo: Vec<Option<Id>>,
}

impl<'a> Machine<'a> {
    /// Obeys one opcode, and gives the result if it was the last.
    fn step(&mut self) -> Step<Option<Id>> {
        match self.number(1)? as u8 {
            b'.' => return self.pop().map(Some),
            0x80 if self.number(1)? > 5 => return Err("has a protocol newer than 5"),
            0x80 | 0x98 => {}
            0x95 => _ = self.take(8)?,
            b'(' if self.marks.len() == MAX_DEPTH => return Err("is nested too deeply"),
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() == Some(&self.stack.len()) => _ = self.marked()?,
            b'0' => _ = self.pop()?,
            b'1' => _ = self.marked()?,
            b'2' => self.stack.push(self.top()?),
            b'q' => self.number(1).and_then(|key| self.remember(key))?,
            b'r' => self.number(4).and_then(|key| self.remember(key))?,
            0x94 => self.remember(self.memo.len() as u64)?,
            b'h' => self.number(1).and_then(|key| self.recall(key))?,
            b'j' => self.number(4).and_then(|key| self.recall(key))?,
            b'a' => self.last(1).and_then(|items| self.append(items))?,
            b'e' | 0x90 => self.marked().and_then(|items| self.append(items))?,
            b's' => self.last(2).and_then(|entries| self.insert(entries))?,
            b'u' => self.marked().and_then(|entries| self.insert(entries))?,
            b'b' => {
                let (state, target) = (self.pop()?, self.top()?);
                if let Object::Call(call) = &mut self.objects[target as usize] {
                    call.state = Some(state);
                }
            }
            opcode => {
                let object = self.object(opcode)?;
                let id = self.add(object)?;
                self.stack.push(id);
            }
        }
        Ok(None)
    }

    /// Obeys an opcode that makes an object.
    fn object(&mut self, opcode: u8) -> Step<Object<'a>> {
        let text = |bytes| std::str::from_utf8(bytes).map_or(Object::Other, Object::Text);
        Ok(match opcode {
            b'N' => Object::Other,
            0x88 | 0x89 => Object::Int((opcode == 0x88).into()),
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            0x8b => signed(self.counted(4)?),
            b'I' | b'L' => {
                let digits = std::str::from_utf8(self.line()?).map_err(|_| MALFORMED)?;
                digits.trim_end_matches('L').parse().map_or(Object::Other, Object::Int)
            }
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'C' => self.counted(1).map(|_| Object::Other)?,
            b'B' => self.counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Other)?,
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b')' | b']' | 0x8f => Object::List(Vec::new()),
            b't' | b'l' | 0x91 => Object::List(self.marked()?),
            0x85..=0x87 => Object::List(self.last(usize::from(opcode - 0x84))?),
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.marked()?),
            b'c' => {
                let (module, name) = (text(self.line()?), text(self.line()?));
                Object::Global(self.add(module)?, self.add(name)?)
            }
            0x93 => self.last(2).map(|names| Object::Global(names[0], names[1]))?,
            b'Q' => Object::Persistent(self.pop()?),
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if opcode == 0x92 { 3 } else { 2 })?;
                Object::Call(Box::new(Call {
                    callee: parts[0],
                    arguments: parts[1],
                    ..Call::default()
                }))
            }
            _ => return Err("has an opcode that torch.save does not write"),
        })
    }

    fn take(&mut self, len: usize) -> Step<&'a [u8]> {
        self.input.split_off(..len).ok_or(TRUNCATED)
    }

    fn number(&mut self, width: usize) -> Step<u64> {
        self.take(width).map(little_endian)
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Step<&'a [u8]> {
        let len = self.number(width)?;
        self.take(len.try_into().map_err(|_| TRUNCATED)?)
    }

    fn line(&mut self) -> Step<&'a [u8]> {
        let len = self.input.iter().position(|&byte| byte == b'\n').ok_or(TRUNCATED)?;
        Ok(&self.take(len + 1)?[..len])
    }

    fn add(&mut self, object: Object<'a>) -> Step<Id> {
        if self.objects.len() == MAX_OBJECTS {
            return Err(TOO_LARGE);
        }
        self.objects.push(object);
        Ok(self.objects.len() as Id - 1)
    }

    /// The height of the stack without its top `count` objects, which must lie above any mark.
    fn below(&self, count: usize) -> Step<usize> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&height| height >= floor).ok_or(MALFORMED)
    }

    fn top(&self) -> Step<Id> {
        Ok(self.stack[self.below(1)?])
    }

    fn pop(&mut self) -> Step<Id> {
        self.below(1)?;
        self.stack.pop().ok_or(MALFORMED)
    }

    fn last(&mut self, count: usize) -> Step<Vec<Id>> {
        let height = self.below(count)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn marked(&mut self) -> Step<Vec<Id>> {
        let height = self.marks.pop().ok_or(MALFORMED)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn remember(&mut self, key: u64) -> Step {
        if key >= MAX_OBJECTS as u64 {
            return Err(MALFORMED);
        }
        self.memo.resize(self.memo.len().max(key as usize + 1), None);
        self.memo[key as usize] = Some(self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Step {
        self.stack.push(self.memo.get(key as usize).copied().flatten().ok_or(MALFORMED)?);
        Ok(())
    }

    fn append(&mut self, new: Vec<Id>) -> Step {
        let target = self.top()?;
        match &mut self.objects[target as usize] {
            Object::List(items) => items.extend(new),
            Object::Call(call) => call.items.extend(new),
            _ => return Err(MALFORMED),
        }
        Ok(())
    }

    fn insert(&mut self, new: Vec<Id>) -> Step {
        let target = self.top()?;
        match &mut self.objects[target as usize] {
            _ if new.len() % 2 == 1 => return Err(MALFORMED),
            Object::Dict(entries) => entries.extend(new),
            Object::Call(call) => call.entries.extend(new),
            _ => return Err(MALFORMED),
        }
        Ok(())
    }
}

/// A little-endian number in two's complement. One too long for 64 bits describes no tensor.
fn signed<'a>(bytes: &[u8]) -> Object<'a> {
    match bytes.len() {
        0 => Object::Int(0),
        len @ 1..=8 => {
            Object::Int((little_endian(bytes) << (64 - 8 * len)) as i64 >> (64 - 8 * len))
        }
        _ => Object::Other,
    }
}
