//! A suite's results, as a table or as JSON.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use selvedge::Memory;
use serde_json::{Map, Value, json};

use super::{Options, measure, plot};

/// The name of Selvedge's own method, and of the method that no implementation can beat. The rest are peers.
pub const OURS: &str = "ours";
pub const FLOOR: &str = "floor";

/// One case's medians, in microseconds.
pub struct Row {
    pub case: String,
    pub memory: Memory,
    /// Rows of one group are averaged together.
    pub group: String,
    pub times: Vec<(&'static str, f64)>,
    /// More keys for the JSON.
    pub details: Map<String, Value>,
}

impl Row {
    /// Of several methods with one name, the fastest counts.
    pub fn new(
        case: impl Into<String>,
        memory: Memory,
        group: impl Into<String>,
        times: Vec<(&'static str, f64)>,
    ) -> Self {
        let mut fastest: Vec<(&str, f64)> = Vec::new();
        for (name, time) in times {
            match fastest.iter_mut().find(|(known, _)| *known == name) {
                Some((_, least)) => *least = least.min(time),
                None => fastest.push((name, time)),
            }
        }
        Row { case: case.into(), memory, group: group.into(), times: fastest, details: Map::new() }
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.into(), value.into());
        self
    }

    fn time(&self, method: &str) -> Option<f64> {
        self.times.iter().find(|(name, _)| *name == method).map(|&(_, time)| time)
    }

    fn ours(&self) -> f64 {
        self.time(OURS).unwrap_or(f64::NAN)
    }

    /// Each peer, its time, and how many times faster Selvedge is.
    pub fn peers(&self) -> impl Iterator<Item = (&'static str, f64, f64)> {
        let peers = self.times.iter().filter(|(name, _)| ![OURS, FLOOR].contains(name));
        peers.map(|&(name, time)| (name, time, time / self.ours()))
    }
}

/// Prints each row as it comes, on the one process that `speaks`.
pub struct Report {
    options: Options,
    json: bool,
    speaks: bool,
    trip: Option<f64>,
    rows: Vec<Row>,
    said: HashSet<String>,
}

impl Report {
    /// `setting` describes the run. Other processes should be asleep or waiting meanwhile, as this times a cache line.
    pub fn new(options: &Options, json: bool, speaks: bool, setting: &str) -> Self {
        let trip = (speaks && !options.quick).then(measure::cache_line_trip).flatten();
        let report = Report { options: options.clone(), json, speaks, trip, rows: Vec::new(), said: HashSet::new() };
        let trip = trip.map_or("not measured".into(), |trip| format!("{trip:.3} µs"));
        report.note(&format!("{setting}; seed {}; a cache line between cores: {trip}", options.seed));
        report
    }

    /// Says something that is no result. With JSON it goes to standard error.
    pub fn note(&self, text: &str) {
        match (self.speaks, self.json) {
            (true, true) => eprintln!("{text}"),
            (true, false) => println!("{text}"),
            (false, _) => {}
        }
    }

    pub fn note_once(&mut self, text: &str) {
        if self.said.insert(text.into()) {
            self.note(text);
        }
    }

    pub fn add(&mut self, row: Row) {
        if self.speaks && self.json {
            let peers = Map::from_iter(row.peers().map(|(name, time, _)| (name.into(), time.into())));
            let mut line = json!({
                "case": row.case, "memory": row.memory.to_string(), "ours_us": row.ours(), "peers": peers,
                "floor_us": row.time(FLOOR), "group": row.group, "seed": self.options.seed, "cache_line_us": self.trip,
            });
            row.details.iter().for_each(|(key, value)| line[key] = value.clone());
            println!("{line}");
        } else if self.speaks {
            let peers = row.peers().map(|(name, time, ratio)| format!("  {name} {time:>10.3} {ratio:>6.2}x"));
            let floor = row.time(FLOOR).map(|floor| format!("  floor {floor:>10.3}"));
            let rest: String = peers.chain(floor).collect();
            println!("{:<26} {:<6}  ours {:>10.3} µs{rest}", row.case, row.memory, row.ours());
        }
        self.rows.push(row);
    }

    /// Prints the geometric means, and draws the plot if one was asked for.
    pub fn finish(self, title: &str) -> Result<()> {
        ensure!(
            !self.rows.is_empty() || !self.speaks,
            "no case of this suite can run here with --cases and --memory as given"
        );
        let mut series: Vec<(String, Vec<(f64, &str)>)> = Vec::new();
        for (row, (peer, _, ratio)) in self.rows.iter().flat_map(|row| row.peers().map(move |peer| (row, peer))) {
            let label = format!("{}, {}, against {peer}", row.memory, row.group);
            match series.iter_mut().find(|(known, _)| *known == label) {
                Some((_, ratios)) => ratios.push((ratio, &row.case)),
                None => series.push((label, vec![(ratio, &row.case)])),
            }
        }
        for (label, mut ratios) in series {
            let mean = (ratios.iter().map(|(ratio, _)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
            let ((worst, case), count) = (ratios[0], ratios.len());
            self.note(&format!("{label}: {mean:.2}x geometric mean of {count}; lowest {worst:.2}x ({case})"));
        }
        let Some(path) = self.options.plot.as_ref().filter(|_| self.speaks) else { return Ok(()) };
        plot::draw(title, &self.rows, path).with_context(|| format!("cannot write {}", path.display()))
    }
}
