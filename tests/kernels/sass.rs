//! Executes one thread of sm_90 machine code as far as its first load of data, and counts on the way.

use std::collections::HashMap;
use std::env;
use std::process::Command;

use selvedge_test_support::{run_with_timeout, sim};

use crate::assembly::assemble;

/// Where a kernel's parameters start in constant bank 0.
const PARAMETERS: usize = 0x210;

pub struct Instruction {
    guard: String,
    /// The name, and then the modifiers.
    pub opcode: Vec<String>,
    operands: Vec<String>,
}

pub struct Code {
    pub instructions: Vec<Instruction>,
    labels: HashMap<String, usize>,
}

pub struct FirstLoad {
    pub address: u64,
    /// Those issued before it, whether their guards held or not.
    pub instructions: usize,
    /// The longest chain of loads before it in which each needs the last for its address or for a branch. Parameters
    /// at fixed addresses are operands, not loads.
    pub dependent_loads: usize,
}

impl Code {
    pub fn of(ptx: &str) -> Code {
        let mut nvdisasm = Command::new(env::var_os("TEST_NVDISASM").unwrap());
        nvdisasm.arg("--print-code").arg(assemble(ptx, "sm_90").0);
        let output = run_with_timeout(nvdisasm);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut code = Code { instructions: Vec::new(), labels: HashMap::new() };
        for line in String::from_utf8_lossy(&output.stdout).lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                code.labels.insert(format!("`({label})"), code.instructions.len());
            } else if let Some((_, text)) = line.strip_prefix("/*").and_then(|line| line.split_once("*/")) {
                let text = text.replace(".reuse", "");
                let mut words = text.split([' ', ',', ';']).filter(|word| !word.is_empty()).peekable();
                let guard = words.next_if(|word| word.starts_with('@')).map_or("PT", |word| &word[1..]).into();
                let opcode = words.next().unwrap().split('.').map(String::from).collect();
                code.instructions.push(Instruction { guard, opcode, operands: words.map(String::from).collect() });
            }
        }
        code
    }

    /// Where the instruction at this place leads, if it is a branch.
    pub fn target(&self, at: usize) -> Option<usize> {
        let Instruction { opcode, operands, .. } = &self.instructions[at];
        (opcode[0] == "BRA").then(|| self.labels[operands.last().unwrap()])
    }

    /// `None` for a thread that has nothing to move.
    pub fn run(
        &self,
        parameters: &[u8],
        [block, thread]: [u32; 2],
        is_data: impl Fn(u64) -> bool,
    ) -> Option<FirstLoad> {
        let registers = HashMap::from([("SR_CTAID.X".into(), (block, 0)), ("SR_TID.X".into(), (thread, 0))]);
        let (mut state, mut next, mut branch_depth) = (Thread { registers, parameters, depth: 0 }, 0, 0);
        for instructions in 0..10_000 {
            let Instruction { guard, opcode, operands } = &self.instructions[next];
            (next, state.depth) = (next + 1, 0);
            let holds = state.get(guard) != 0;
            match &*opcode[0] {
                "BRA" => {
                    let (label, conditions) = operands.split_last().unwrap();
                    if holds && conditions.iter().all(|condition| state.get(condition) != 0) {
                        next = self.labels[label];
                    }
                    branch_depth = branch_depth.max(state.depth);
                }
                _ if !holds => {}
                "EXIT" | "BAR" => return None,
                "LDG" => {
                    let (register, offset) = terms(&operands[1]);
                    let address = state.get_wide(register.trim_end_matches(".64")).wrapping_add(offset as u64);
                    state.depth = state.depth.max(branch_depth);
                    if is_data(address) {
                        return Some(FirstLoad { address, instructions, dependent_loads: state.depth });
                    }
                    state.depth += 1;
                    state.fill(&operands[0], &sim::peek(address..address + width(opcode) as u64).unwrap());
                }
                "LDC" | "ULDC" => {
                    let (register, bytes) = (terms(&operands[1]).0, state.constant(&operands[1], width(opcode)));
                    if register != "RZ" {
                        state.depth = state.depth.max(branch_depth) + 1;
                    }
                    state.fill(&operands[0], &bytes);
                }
                _ => state.compute(opcode, operands),
            }
        }
        panic!("the thread never loads");
    }
}

fn width(opcode: &[String]) -> usize {
    let bits = opcode[1..].iter().find_map(|modifier| modifier.trim_start_matches('U').parse().ok());
    bits.unwrap_or(32) / 8
}

fn number(text: &str) -> Option<i64> {
    let magnitude = i64::from_str_radix(text.trim_start_matches('-').strip_prefix("0x")?, 16).ok()?;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

/// The register and the offset in an address's last brackets.
fn terms(address: &str) -> (&str, i64) {
    let terms = || address.rsplit_once('[').unwrap().1.trim_end_matches(']').split('+');
    (terms().find(|term| number(term).is_none()).unwrap_or("RZ"), terms().filter_map(number).sum())
}

/// The register so many after this one.
fn after(register: &str, steps: usize) -> String {
    let (file, index) = register.split_at(register.find('R').map_or(0, |at| at + 1));
    index.parse::<usize>().map_or(register.into(), |index| format!("{file}{}", index + steps))
}

struct Thread<'a> {
    /// Values, and how many dependent loads led to each.
    registers: HashMap<String, (u32, usize)>,
    parameters: &'a [u8],
    /// The same count for what the current instruction has read.
    depth: usize,
}

impl Thread<'_> {
    fn get(&mut self, operand: &str) -> u32 {
        match operand.split_at(1) {
            ("!", rest) => u32::from(self.get(rest) == 0),
            ("~", rest) => !self.get(rest),
            ("-", rest) => self.get(rest).wrapping_neg(),
            ("c", _) => bytemuck::pod_read_unaligned(&self.constant(operand, 4)),
            _ if operand.ends_with("PT") => 1,
            _ if operand.ends_with("RZ") => 0,
            _ => number(operand).map(|value| value as u32).unwrap_or_else(|| {
                let (value, depth) = *self.registers.get(operand).unwrap_or(&(0xdead_beef, 0));
                self.depth = self.depth.max(depth);
                value
            }),
        }
    }

    fn get_wide(&mut self, register: &str) -> u64 {
        u64::from(self.get(register)) | u64::from(self.get(&after(register, 1))) << 32
    }

    /// What the driver keeps below the parameters reads as zeros.
    fn constant(&mut self, operand: &str, bytes: usize) -> Vec<u8> {
        assert!(operand.starts_with("c[0x0]"), "{operand} is in another bank");
        let (register, offset) = terms(operand);
        let at = (self.get(register).wrapping_add(offset as u32) as usize).checked_sub(PARAMETERS);
        at.map_or(vec![0; bytes], |at| self.parameters[at..at + bytes].to_vec())
    }

    fn set(&mut self, register: &str, value: u32) {
        self.registers.insert(register.into(), (value, self.depth));
    }

    fn fill(&mut self, register: &str, bytes: &[u8]) {
        for (index, word) in bytes.chunks(4).enumerate() {
            self.set(&after(register, index), word.iter().rfold(0, |value, &byte| value << 8 | u32::from(byte)));
        }
    }

    /// The uniform datapath's instructions are the others' with a U in front.
    fn compute(&mut self, opcode: &[String], operands: &[String]) {
        let (name, has) = (opcode[0].trim_start_matches('U'), |modifier| opcode.iter().any(|own| own == modifier));
        if matches!(name, "BSSY" | "BSYNC" | "NOP" | "WARPSYNC" | "YIELD") {
            return;
        }
        let is_predicate = |operand: &&String| operand.trim_start_matches('U').starts_with('P');
        let outputs = match name {
            "IADD3" | "LEA" | "IMAD" => 1 + operands[1..].iter().take_while(is_predicate).count(),
            "LOP3" => 1 + operands.iter().take_while(is_predicate).count(),
            "ISETP" | "PLOP3" => 2,
            _ => 1,
        };
        let (outputs, inputs) = operands.split_at(outputs);
        let mut values = Vec::from_iter(inputs.iter().map(|input| self.get(input)));
        values.resize(values.len().max(5), 0);
        let [a, b, c, d, e] = [0, 1, 2, 3, 4].map(|index| values[index]);
        let extend = |value: u32| if has("U32") { i64::from(value) } else { i64::from(value as i32) };
        // A negated zero still carries.
        let term = |index: usize| match values[index] {
            0 if inputs[index].starts_with('-') => 1 << 32,
            value => u64::from(value),
        };
        let with_carry = |sum: u64| vec![sum as u32, u32::from(sum >> 32 > 0), u32::from(sum >> 33 > 0)];
        let bit = |at: u32, table: u32| table >> ((a >> at & 1) << 2 | (b >> at & 1) << 1 | c >> at & 1) & 1;
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let results = match name {
            "MOV" | "S2R" | "S2UR" | "R2UR" => vec![a],
            "CS2R" => return self.fill(&outputs[0], &[0; 8]),
            "VIADD" => vec![a.wrapping_add(b)],
            "SEL" => vec![if c != 0 { a } else { b }],
            "VIMNMX" => vec![if (extend(a) < extend(b)) == (c != 0) { a } else { b }],
            "IADD3" => with_carry(term(0) + term(1) + term(2) + u64::from(d + e)),
            "IMAD" if has("WIDE") || has("HI") => {
                let sum = (extend(a).wrapping_mul(extend(b)) as u64).wrapping_add(self.get_wide(&inputs[2]));
                assert_eq!(outputs.len(), 1);
                return self.fill(&outputs[0], &sum.to_le_bytes()[if has("HI") { 4 } else { 0 }..]);
            }
            "IMAD" => vec![a.wrapping_mul(b).wrapping_add(c).wrapping_add(d)],
            "LEA" if has("SX32") => vec![((i64::from(a as i32) << c >> 32) as u32).wrapping_add(b).wrapping_add(d)],
            "LEA" if has("HI") => with_carry((pair(a, c) << d >> 32) + term(1) + u64::from(e)),
            "LEA" => with_carry(u64::from(a << c) + term(1)),
            "LOP3" => {
                let value = (0..32).fold(0, |value, at| value | bit(at, d) << at);
                [u32::from(value != 0 || e != 0), value][2 - outputs.len()..].to_vec()
            }
            "PLOP3" => vec![bit(0, d), bit(0, e)],
            "SHF" => {
                let most = if has("U64") || has("S64") { 63 } else { 32 };
                let (both, by) = (pair(a, c), if has("W") { b % 32 } else { b.min(most) });
                let right = if has("S32") || has("S64") { (both as i64 >> by) as u64 } else { both >> by };
                vec![(if has("L") { both << by } else { right } >> if has("HI") { 32 } else { 0 }) as u32]
            }
            "ISETP" => {
                let order = extend(a).cmp(&extend(b));
                let holds = match &*opcode[1] {
                    _ if has("EX") && order.is_eq() => d != 0,
                    "EQ" => order.is_eq(),
                    "NE" => order.is_ne(),
                    "LT" => order.is_lt(),
                    "LE" => order.is_le(),
                    "GT" => order.is_gt(),
                    _ => order.is_ge(),
                };
                [holds, !holds]
                    .map(|holds| if has("OR") { c | u32::from(holds) } else { c & u32::from(holds) })
                    .to_vec()
            }
            _ => panic!("{} {operands:?} is not known here", opcode.join(".")),
        };
        outputs.iter().zip(results).for_each(|(output, value)| self.set(output, value));
    }
}
