//! A queue that is searched by context, source and tag, with wildcards, for its oldest entry that matches.
//!
//! Entries are matched in order of arrival nearly always, so they wait in a plain queue. Those that a search passes over
//! are moved to an index, once each. No search is therefore long, however many entries there are.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use rustc_hash::FxHashMap;

use super::match_key::MatchKey;

/// How many entries a search passes over before it indexes them.
const LINEAR_SEARCH: usize = 8;

/// A communicator, a source and a tag. A receive's source and tag can be `None`, for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pattern {
    pub context: u64,
    pub source: Option<u32>,
    pub tag: Option<u32>,
}

impl Pattern {
    #[inline(always)]
    pub fn new(key: &MatchKey, source: Option<u32>) -> Self {
        Pattern { context: key.context_id.0, source, tag: key.tag }
    }

    #[inline(always)]
    fn admits(&self, message: &Pattern) -> bool {
        self.context == message.context
            && (self.source.is_none() || self.source == message.source)
            && (self.tag.is_none() || self.tag == message.tag)
    }

    /// Itself alone, or else every pattern that admits it.
    fn keys(self, widened: bool) -> impl Iterator<Item = Pattern> {
        let Pattern { context, source, tag } = self;
        let keys = [(source, tag), (source, None), (None, tag), (None, None)].into_iter();
        keys.take(if widened { 4 } else { 1 }).map(move |(source, tag)| Pattern { context, source, tag })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |what, value: Option<u32>| value.map_or(format!("any {what}"), |value| format!("{what} {value}"));
        write!(f, "from {} with {}", show("rank", self.source), show("tag", self.tag))
    }
}

/// Where a search found an entry. It holds until the queue next changes.
#[derive(Clone, Copy)]
enum Position {
    Recent(usize),
    Indexed(u64),
}

/// What a queue holds.
pub(super) trait Named {
    /// What tells it from every other, if it can be withdrawn.
    fn name(&self) -> Option<u64>;
}

/// A queue of messages, which receives search, or else of receives, which messages search.
pub(super) struct MatchQueue<T, const OF_MESSAGES: bool> {
    /// All newer than those in the index.
    recent: VecDeque<(Pattern, T)>,
    /// By age.
    indexed: BTreeMap<u64, (Pattern, T)>,
    keys: BTreeSet<(Pattern, u64)>,
    /// The age of each indexed entry that has a name.
    named: FxHashMap<u64, u64>,
    next_age: u64,
}

impl<T, const OF_MESSAGES: bool> Default for MatchQueue<T, OF_MESSAGES> {
    fn default() -> Self {
        let (recent, indexed, keys, named) = Default::default();
        MatchQueue { recent, indexed, keys, named, next_age: 0 }
    }
}

impl<T: Named, const OF_MESSAGES: bool> MatchQueue<T, OF_MESSAGES> {
    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, entry: T) {
        self.recent.push_back((pattern, entry));
    }

    #[inline(always)]
    fn matches(entry: &Pattern, sought: &Pattern) -> bool {
        if OF_MESSAGES { sought.admits(entry) } else { entry.admits(sought) }
    }

    /// The oldest entry that matches.
    #[inline(always)]
    fn find(&mut self, sought: &Pattern) -> Option<Position> {
        match self.recent.front() {
            None if self.indexed.is_empty() => None,
            Some((first, _)) if self.indexed.is_empty() && Self::matches(first, sought) => Some(Position::Recent(0)),
            _ => self.search(&{ *sought }),
        }
    }

    fn search(&mut self, sought: &Pattern) -> Option<Position> {
        let oldest = |key| self.ages(key).next();
        if let Some(age) = sought.keys(!OF_MESSAGES).filter_map(oldest).min() {
            return Some(Position::Indexed(age));
        }
        let found = self.recent.iter().position(|(entry, _)| Self::matches(entry, sought));
        let passed = found.unwrap_or(self.recent.len());
        if passed <= LINEAR_SEARCH {
            return found.map(Position::Recent);
        }
        self.index(passed);
        found.map(|_| Position::Recent(0))
    }

    fn ages(&self, key: Pattern) -> impl Iterator<Item = u64> {
        self.keys.range((key, 0)..=(key, u64::MAX)).map(|&(_, age)| age)
    }

    fn index(&mut self, count: usize) {
        for (pattern, entry) in self.recent.drain(..count) {
            self.keys.extend(pattern.keys(OF_MESSAGES).map(|key| (key, self.next_age)));
            self.named.extend(entry.name().map(|name| (name, self.next_age)));
            self.indexed.insert(self.next_age, (pattern, entry));
            self.next_age += 1;
        }
    }

    #[inline(always)]
    pub fn peek(&mut self, sought: &Pattern) -> Option<&T> {
        let found = match self.find(sought)? {
            Position::Recent(position) => self.recent.get(position),
            Position::Indexed(age) => self.indexed.get(&age),
        };
        found.map(|(_, entry)| entry)
    }

    #[inline(always)]
    fn remove(&mut self, position: Position) -> Option<T> {
        let removed = match position {
            Position::Recent(0) => self.recent.pop_front(),
            Position::Recent(position) => self.recent.remove(position),
            Position::Indexed(age) => self.unindex(age),
        };
        removed.map(|(_, entry)| entry)
    }

    fn unindex(&mut self, age: u64) -> Option<(Pattern, T)> {
        let (pattern, entry) = self.indexed.remove(&age)?;
        pattern.keys(OF_MESSAGES).for_each(|key| _ = self.keys.remove(&(key, age)));
        entry.name().and_then(|name| self.named.remove(&name));
        Some((pattern, entry))
    }

    /// Removes the oldest entry that matches.
    #[inline(always)]
    pub fn take(&mut self, sought: &Pattern) -> Option<T> {
        let position = self.find(sought)?;
        self.remove(position)
    }

    /// Removes the entry with this name.
    pub fn withdraw(&mut self, name: u64) -> Option<T> {
        self.index(self.recent.len());
        self.remove(Position::Indexed(*self.named.get(&name)?))
    }

    pub fn take_all(&mut self) -> Vec<T> {
        let MatchQueue { recent, indexed, .. } = std::mem::take(self);
        indexed.into_values().chain(recent).map(|(_, entry)| entry).collect()
    }
}
