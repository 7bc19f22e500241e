//! The cases of `selvedge bench p2p`.

use anyhow::Result;
use selvedge::Layout;

use crate::bench::Options;
use crate::bench::peers::Runs;

/// How many messages a rate case has in flight, and how many bytes at most.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 128 << 20;

pub struct Case {
    pub name: String,
    pub group: &'static str,
    /// The message's size, in 8-byte words.
    pub words: usize,
    /// For a strided message, the words in a run. A gap as long follows each.
    pub run: Option<usize>,
    /// For a rate case, the messages in flight. A latency case is a ping-pong.
    pub window: Option<usize>,
}

impl Case {
    fn new(rate: bool, bytes: usize, run: Option<usize>) -> Self {
        let group = match (rate, run) {
            (false, None) => "latency",
            (true, None) => "rate",
            (false, Some(_)) => "strided latency",
            (true, Some(_)) => "strided rate",
        };
        let suffix = run.map_or(String::new(), |run| format!("-strided{}", 8 * run));
        let name = format!("{}-{bytes}{suffix}", if rate { "rate" } else { "latency" });
        let window = rate.then(|| (WINDOW_BYTES / bytes).min(WINDOW));
        Case { name, group, words: bytes / 8, run, window }
    }

    /// The words that one message spans.
    pub fn extent(&self) -> usize {
        if self.run.is_some() { 2 * self.words } else { self.words }
    }

    /// How many messages go one way in a call.
    pub fn messages(&self) -> usize {
        self.window.unwrap_or(1)
    }

    pub fn run_words(&self) -> usize {
        self.run.unwrap_or(self.words)
    }

    /// One of the messages that lie at an address as the program has them.
    #[inline]
    pub fn laid_out(&self, first: u64, message: usize) -> Runs {
        Runs { address: first + (8 * message * self.extent()) as u64, gap: self.run.unwrap_or(0) }
    }

    /// One of the messages that lie at an address without gaps.
    pub fn packed(&self, first: u64, message: usize) -> Runs {
        Runs { address: first + (8 * message * self.words) as u64, gap: 0 }
    }

    /// The room to pack a call's messages, if they are strided.
    pub fn packed_bytes(&self) -> usize {
        self.run.map_or(0, |_| 8 * self.messages() * self.words)
    }

    pub fn is_sent(&self, word: usize) -> bool {
        self.run.is_none_or(|run| (word / run).is_multiple_of(2))
    }

    pub fn layout(&self) -> Result<Option<Layout>> {
        Ok(self.run.map(|run| Layout::of::<f64>().vector(self.words / run, run, 2 * run as i64)).transpose()?)
    }
}

pub fn all(options: &Options) -> Vec<Case> {
    let mut rng = fastrand::Rng::with_seed(options.seed);
    let mut shapes = Vec::from_iter([3, 6, 9, 12, 13, 14, 15, 16, 18, 20, 23, 26].map(|power| (1 << power, None)));
    shapes.extend(
        [(64, 1), (4 << 10, 1), (256 << 10, 1), (4 << 10, 16), (256 << 10, 16), (16 << 20, 16)]
            .map(|(bytes, run)| (bytes, Some(run))),
    );
    for strided in [false, false, true] {
        let (run, power) = (rng.usize(1..40), rng.u32(1..14));
        shapes.push((8 * run * rng.usize(1 << power..2 << power), strided.then_some(run)));
    }
    shapes.retain(|&(bytes, _)| !options.quick || bytes <= 16 << 10);
    [false, true]
        .into_iter()
        .flat_map(|rate| shapes.iter().map(move |&(bytes, run)| Case::new(rate, bytes, run)))
        .collect()
}
