//! The opcodes of pickle protocols 2 to 5 that build plain data. The others name or call code, and end the reading.

use rustc_hash::FxHashMap;

use super::document::{Document, Fault, Id, MAX_DEPTH, Node};

/// GLOBAL, STACK_GLOBAL, REDUCE, BUILD, INST, OBJ, NEWOBJ, NEWOBJ_EX, EXT1, EXT2, EXT4, PERSID and BINPERSID.
const CODE: &[u8] = b"c\x93Rbio\x81\x92\x82\x83\x84PQ";
const MAX_REFERENCES: usize = 1 << 26;

pub(super) fn parse(bytes: &[u8]) -> Result<Document<'_>, Fault> {
    let (stack, marks, memo) = Default::default();
    let mut machine = Machine { bytes, at: 0, document: Document::new(bytes.len()), stack, marks, memo };
    for _ in 0..MAX_REFERENCES {
        match machine.take(1)?[0] {
            b'.' => {
                machine.document.root = machine.top()?;
                return Ok(machine.document);
            }
            opcode => machine.step(opcode)?,
        }
    }
    Err(Fault::Limit("it has over 67 million instructions"))
}

struct Machine<'a> {
    bytes: &'a [u8],
    at: usize,
    document: Document<'a>,
    stack: Vec<Id>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: FxHashMap<u64, Id>,
}

impl<'a> Machine<'a> {
    fn step(&mut self, opcode: u8) -> Result<(), Fault> {
        let node = match opcode {
            // PROTO and FRAME.
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' if self.marks.len() == MAX_DEPTH => return Err(Fault::Limit("its values nest over 64 deep")),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'N' => Node::Null,
            0x88 | 0x89 => Node::Integer((opcode == 0x88).into()),
            b'K' => Node::Integer(self.unsigned(1)? as i64),
            b'M' => Node::Integer(self.unsigned(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8A => signed(self.counted(1)?),
            0x8B => signed(self.counted(4)?),
            b'G' => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            // Strings and bytes, by the width of their length.
            0x8C | b'U' | b'C' => Node::Text(String::from_utf8_lossy(self.counted(1)?)),
            b'X' | b'T' | b'B' => Node::Text(String::from_utf8_lossy(self.counted(4)?)),
            0x8D | 0x8E | 0x96 => Node::Text(String::from_utf8_lossy(self.counted(8)?)),
            // Tuples and sets are read as lists.
            b']' | b')' | 0x8F => Node::List(Vec::new()),
            b'}' => Node::Map(Vec::new()),
            0x85..=0x87 => Node::List(self.pop(usize::from(opcode - 0x84))?),
            b't' | b'l' | 0x91 => Node::List(self.pop_to_mark()?),
            b'd' => Node::Map(self.pop_to_mark()?),
            b'a' => return self.pop(1).and_then(|items| self.extend(items)),
            b's' => return self.pop(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.pop_to_mark().and_then(|items| self.extend(items)),
            b'q' | b'r' | 0x94 => return self.remember(opcode),
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                let id = *self.memo.get(&key).ok_or_else(|| self.damaged())?;
                self.stack.push(id);
                return Ok(());
            }
            b'0' => return self.pop(1).map(drop),
            b'1' => return self.pop_to_mark().map(drop),
            _ if CODE.contains(&opcode) => return Err(Fault::Code(self.at - 1)),
            _ => return Err(self.damaged()),
        };
        self.stack.push(self.document.add(node)?);
        Ok(())
    }

    fn remember(&mut self, opcode: u8) -> Result<(), Fault> {
        let key = match opcode {
            b'q' => self.unsigned(1)?,
            b'r' => self.unsigned(4)?,
            _ => self.memo.len() as u64,
        };
        // Each value is remembered at most once.
        if self.memo.len() > self.document.nodes.len() {
            return Err(self.damaged());
        }
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn extend(&mut self, items: Vec<Id>) -> Result<(), Fault> {
        let top = self.top()?;
        match &mut self.document.nodes[top as usize] {
            Node::List(ids) => ids.extend(items),
            Node::Map(ids) if items.len().is_multiple_of(2) => ids.extend(items),
            _ => return Err(self.damaged()),
        }
        Ok(())
    }

    fn top(&self) -> Result<Id, Fault> {
        self.stack.last().copied().ok_or_else(|| self.damaged())
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let rest = self.stack.len().checked_sub(count).filter(|&rest| rest >= floor).ok_or_else(|| self.damaged())?;
        Ok(self.stack.drain(rest..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, Fault> {
        let mark = self.marks.pop().ok_or_else(|| self.damaged())?;
        self.pop(self.stack.len() - mark)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8], Fault> {
        let bytes = self.bytes[self.at..].get(..count).ok_or_else(|| self.damaged())?;
        self.at += count;
        Ok(bytes)
    }

    fn unsigned(&mut self, width: usize) -> Result<u64, Fault> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their length.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], Fault> {
        let count = self.unsigned(width)?;
        self.take(count.try_into().unwrap_or(usize::MAX))
    }

    fn damaged(&self) -> Fault {
        Fault::Damaged(format!("at byte {} of {}", self.at, self.bytes.len()))
    }
}

/// Little-endian two's complement. No number of a dump is wider than 64 bits.
fn signed(bytes: &[u8]) -> Node<'static> {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        ..=8 => Node::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte))),
        _ => Node::Null,
    }
}
