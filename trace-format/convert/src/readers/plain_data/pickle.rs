//! The opcodes of pickle protocols 2 to 5 that build plain data. The others name or call code, and end the reading.

use std::io::{BufReader, ErrorKind, Read};

use rustc_hash::FxHashMap;

use super::document::{Document, Fault, Id, MAX_DEPTH};

/// GLOBAL, STACK_GLOBAL, REDUCE, BUILD, INST, OBJ, NEWOBJ, NEWOBJ_EX, EXT1, EXT2, EXT4, PERSID and BINPERSID.
const CODE: &[u8] = b"c\x93Rbio\x81\x92\x82\x83\x84PQ";
const MAX_TEXT_BYTES: u64 = 16 << 20;
/// The size is checked after so many bytes of the file, which cannot add much to it.
const CHECK_INTERVAL_BYTES: u64 = 1 << 20;

pub(crate) fn parse(source: impl Read) -> Result<Document, Fault> {
    let mut machine = Machine {
        source: BufReader::with_capacity(1 << 16, source),
        at: 0,
        document: Document::new(),
        stack: Vec::new(),
        open: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
        open_in_memo: FxHashMap::default(),
        bytes: Vec::new(),
    };
    let mut next_check = 0;
    loop {
        if machine.at >= next_check {
            machine.check_size()?;
            next_check = machine.at + CHECK_INTERVAL_BYTES;
        }
        match machine.take()? {
            [b'.'] => break,
            [opcode] => machine.step(opcode)?,
        }
    }
    let root = machine.pop(1)?[0];
    Ok(machine.document.finish(root, machine.at as usize))
}

struct Machine<R> {
    source: BufReader<R>,
    at: u64,
    document: Document,
    /// A container that may still get items is [`Id::UNKNOWN`] here and in `memo`.
    stack: Vec<Id>,
    /// Those containers, in the order of their positions.
    open: Vec<Container>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: Vec<Id>,
    /// The positions on the stack of the open containers, by their keys in `memo`.
    open_in_memo: FxHashMap<usize, usize>,
    /// The last string or long number.
    bytes: Vec<u8>,
}

struct Container {
    position: usize,
    is_map: bool,
    items: Vec<Id>,
    memo_key: Option<usize>,
}

impl<R: Read> Machine<R> {
    #[inline]
    fn step(&mut self, opcode: u8) -> Result<(), Fault> {
        let id = match opcode {
            b'h' => self.unsigned::<1>().and_then(|key| self.recall(key as usize))?,
            b'j' => self.unsigned::<4>().and_then(|key| self.recall(key as usize))?,
            b'q' => return self.unsigned::<1>().and_then(|key| self.remember(key as usize)),
            b'r' => return self.unsigned::<4>().and_then(|key| self.remember(key as usize)),
            0x94 => return self.remember(self.memo.len()),
            // PROTO and FRAME.
            0x80 => return self.take::<1>().map(drop),
            0x95 => return self.take::<8>().map(drop),
            b'(' if self.marks.len() == MAX_DEPTH => return Err(Fault::TOO_DEEP),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'N' => Id::NULL,
            0x88 | 0x89 => self.document.add_integer((opcode == 0x88).into()),
            b'K' => self.unsigned::<1>().map(|number| self.document.add_integer(number as i64))?,
            b'M' => self.unsigned::<2>().map(|number| self.document.add_integer(number as i64))?,
            b'J' => self.take().map(|bytes| self.document.add_integer(i32::from_le_bytes(bytes).into()))?,
            0x8A => self.long_number::<1>()?,
            0x8B => self.long_number::<4>()?,
            b'G' => self.take().map(|bytes| self.document.add_float(f64::from_be_bytes(bytes)))?,
            // Strings and bytes, by the width of their length.
            0x8C | b'U' | b'C' => self.text::<1>()?,
            b'X' | b'T' | b'B' => self.text::<4>()?,
            0x8D | 0x8E | 0x96 => self.text::<8>()?,
            // Tuples and sets are read as lists.
            b']' | 0x8F => self.begin(Vec::new(), false),
            b'}' => self.begin(Vec::new(), true),
            b'l' | b'd' => self.pop_to_mark().map(|items| self.begin(items, opcode == b'd'))?,
            b')' => self.document.add_container(&[], false),
            0x85..=0x87 => self.pop((opcode - 0x84).into()).map(|items| self.document.add_container(&items, false))?,
            b't' | 0x91 => self.pop_to_mark().map(|items| self.document.add_container(&items, false))?,
            b'a' => return self.pop(1).and_then(|items| self.extend(items)),
            b's' => return self.pop(2).and_then(|items| self.extend(items)),
            b'e' | b'u' | 0x90 => return self.pop_to_mark().and_then(|items| self.extend(items)),
            b'0' => return self.pop(1).map(drop),
            b'1' => return self.pop_to_mark().map(drop),
            _ if CODE.contains(&opcode) => return Err(Fault::Code(self.at - 1)),
            _ => return Err(self.damaged()),
        };
        self.stack.push(id);
        Ok(())
    }

    fn check_size(&self) -> Result<(), Fault> {
        let in_open: usize = self.open.iter().map(|open| size_of_val(open) + size_of_val(&open.items[..])).sum();
        self.document.check_size(in_open + size_of_val(&self.stack[..]) + size_of_val(&self.memo[..]))
    }

    fn begin(&mut self, items: Vec<Id>, is_map: bool) -> Id {
        self.open.push(Container { position: self.stack.len(), is_map, items, memo_key: None });
        Id::UNKNOWN
    }

    fn open_on_top(&mut self) -> Option<&mut Container> {
        self.open.last_mut().filter(|open| self.stack.get(open.position..) == Some(&[Id::UNKNOWN]))
    }

    fn extend(&mut self, items: Vec<Id>) -> Result<(), Fault> {
        match self.open_on_top() {
            Some(open) if open.items.is_empty() => open.items = items,
            Some(open) => open.items.extend(items),
            None => return Err(self.damaged()),
        }
        Ok(())
    }

    /// A container is complete once it leaves the stack or is referred to. Plain data never holds itself.
    fn close(&mut self, index: usize) {
        let Container { position, is_map, ref mut items, memo_key } = self.open[index];
        if self.stack[position] != Id::UNKNOWN {
            return;
        }
        let id = self.document.add_container(&std::mem::take(items), is_map);
        self.stack[position] = id;
        if let Some(key) = memo_key {
            self.memo[key] = id;
            self.open_in_memo.remove(&key);
        }
    }

    fn remember(&mut self, key: usize) -> Result<(), Fault> {
        let Some(&top) = self.stack.last() else { return Err(self.damaged()) };
        // Keys count up, and each takes an opcode.
        if key as u64 > self.at {
            return Err(self.damaged());
        }
        if key >= self.memo.len() {
            self.memo.resize(key + 1, Id::UNKNOWN);
        }
        self.memo[key] = top;
        if let Some(open) = self.open_on_top() {
            let (position, earlier_key) = (open.position, open.memo_key.replace(key));
            if earlier_key.is_some() {
                return Err(self.damaged());
            }
            self.open_in_memo.insert(key, position);
        }
        Ok(())
    }

    #[inline]
    fn recall(&mut self, key: usize) -> Result<Id, Fault> {
        if let Some(&id) = self.memo.get(key).filter(|&&id| id != Id::UNKNOWN) {
            return Ok(id);
        }
        let position = *self.open_in_memo.get(&key).ok_or_else(|| self.damaged())?;
        self.close(self.open.partition_point(|open| open.position < position));
        Ok(self.stack[position])
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        let floor = self.marks.last().copied().unwrap_or(0);
        let rest = self.stack.len().checked_sub(count).filter(|&rest| rest >= floor).ok_or_else(|| self.damaged())?;
        while self.open.last().is_some_and(|open| open.position >= rest) {
            self.close(self.open.len() - 1);
            self.open.pop();
        }
        Ok(self.stack.drain(rest..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, Fault> {
        let mark = self.marks.pop().ok_or_else(|| self.damaged())?;
        self.pop(self.stack.len() - mark)
    }

    fn text<const WIDTH: usize>(&mut self) -> Result<Id, Fault> {
        self.take_counted::<WIDTH>()?;
        Ok(self.document.add_text(&String::from_utf8_lossy(&self.bytes)))
    }

    /// Little-endian two's complement. No number of a dump is wider than 64 bits.
    fn long_number<const WIDTH: usize>(&mut self) -> Result<Id, Fault> {
        self.take_counted::<WIDTH>()?;
        if self.bytes.len() > size_of::<i64>() {
            return Ok(Id::NULL);
        }
        let sign = if self.bytes.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
        Ok(self.document.add_integer(self.bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte))))
    }

    #[inline]
    fn take<const COUNT: usize>(&mut self) -> Result<[u8; COUNT], Fault> {
        let mut bytes = [0; COUNT];
        self.source.read_exact(&mut bytes).map_err(|error| self.unreadable(&error))?;
        self.at += COUNT as u64;
        Ok(bytes)
    }

    #[inline]
    fn unsigned<const WIDTH: usize>(&mut self) -> Result<u64, Fault> {
        Ok(self.take::<WIDTH>()?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Reads the bytes that follow their length into `self.bytes`.
    fn take_counted<const WIDTH: usize>(&mut self) -> Result<(), Fault> {
        let count = self.unsigned::<WIDTH>()?;
        if count > MAX_TEXT_BYTES {
            return Err(self.damaged());
        }
        self.bytes.resize(count as usize, 0);
        self.source.read_exact(&mut self.bytes).map_err(|error| self.unreadable(&error))?;
        self.at += count;
        Ok(())
    }

    #[cold]
    fn unreadable(&self, error: &std::io::Error) -> Fault {
        match error.kind() {
            ErrorKind::UnexpectedEof => Fault::Damaged(format!("it ends after {} bytes", self.at)),
            _ => Fault::Damaged(format!("at byte {}: {error}", self.at)),
        }
    }

    #[cold]
    fn damaged(&self) -> Fault {
        Fault::Damaged(format!("at byte {}", self.at))
    }
}
