//! An iteration of conjugate gradients, for all of a process's endpoints. Its numbers never leave their processor.

use anyhow::Result;
use selvedge::{BufferMut, Endpoint, Mesh, MeshHalo, Op};

use super::mesh::{Square, System};

/// How `y` changes, with a vector `x` and the ratio `r` of two numbers. That is 0 once the residual is.
#[derive(Clone, Copy)]
pub enum Update {
    /// `y + r x`
    Add,
    /// `y - r x`
    Subtract,
    /// `x + r y`
    Turn,
}

/// Some rows of a matrix, compressed. Row `which[k]` has the entries from `starts[k]` to `starts[k + 1]`.
#[derive(Default)]
pub struct Rows {
    pub which: Vec<u32>,
    pub starts: Vec<u32>,
    pub columns: Vec<u32>,
    pub values: Vec<f64>,
}

/// Vectors of unequal length are cut to the shorter, which leaves out the ghosts.
pub trait Processor {
    type Array: BufferMut<Element = f64> + Send + 'static;
    type Matrix;

    fn upload(&self, values: Vec<f64>) -> Result<Self::Array>;
    fn upload_matrix(&self, rows: Rows) -> Result<Self::Matrix>;
    fn download(&self, array: &Self::Array) -> Result<Vec<f64>>;
    fn copy(&self, from: &Self::Array, to: &mut Self::Array) -> Result<()>;
    fn multiply(&self, matrix: &Self::Matrix, x: &Self::Array, y: &mut Self::Array) -> Result<()>;
    fn dot(&mut self, factors: [&Self::Array; 2], sum: &mut Self::Array) -> Result<()>;
    fn update(&self, how: Update, y: &mut Self::Array, x: &Self::Array, ratio: [&Self::Array; 2]) -> Result<()>;
}

/// One endpoint's share of the system.
pub struct Part<P: Processor> {
    pub halo: MeshHalo<f64>,
    pub processor: P,
    owned: Vec<u64>,
    /// The rows that need no ghost, and the others.
    core: P::Matrix,
    rim: P::Matrix,
    u: P::Array,
    residual: P::Array,
    /// With ghosts.
    direction: P::Array,
    product: P::Array,
    /// The residual's squared norm.
    squared: P::Array,
    /// Room for a dot product, unless a collective has it.
    sum: Option<P::Array>,
    pub endpoint: Endpoint,
}

fn compress(system: &System, is_core: bool) -> Rows {
    let mut rows = Rows { starts: vec![0], ..Rows::default() };
    for (row, entries) in system.rows.iter().enumerate() {
        if entries.iter().all(|entry| entry.0 < system.owned.len()) == is_core {
            rows.which.push(row as u32);
            rows.columns.extend(entries.iter().map(|entry| entry.0 as u32));
            rows.values.extend(entries.iter().map(|entry| entry.1));
            rows.starts.push(rows.values.len() as u32);
        }
    }
    rows
}

impl<P: Processor> Part<P> {
    pub fn all(endpoints: Vec<Endpoint>, square: Square, processor: fn(&Endpoint) -> Result<P>) -> Result<Vec<Self>> {
        let (mut started, mut parts) = (Vec::new(), Vec::new());
        for endpoint in endpoints {
            let system = square.assemble(endpoint.rank(), endpoint.size());
            let halo = MeshHalo::start_new(&endpoint, &Mesh::from_ids(&system.owned[..], &system.ghosts[..]))?;
            started.push((halo, system, endpoint));
        }
        for (halo, system, endpoint) in started {
            let processor = processor(&endpoint)?;
            let zeros = |len| processor.upload(vec![0.0; len]);
            parts.push(Part {
                halo: halo.finish()?,
                core: processor.upload_matrix(compress(&system, true))?,
                rim: processor.upload_matrix(compress(&system, false))?,
                u: zeros(system.owned.len())?,
                direction: processor.upload([&system.right_side[..], &vec![0.0; system.ghosts.len()]].concat())?,
                residual: processor.upload(system.right_side)?,
                product: zeros(system.owned.len())?,
                squared: zeros(1)?,
                sum: Some(zeros(1)?),
                owned: system.owned,
                processor,
                endpoint,
            });
        }
        dot(&mut parts, Self::square_residual, |part, squared| part.processor.copy(squared, &mut part.squared))?;
        Ok(parts)
    }

    fn square_residual(&mut self, sum: &mut P::Array) -> Result<()> {
        self.processor.dot([&self.residual; 2], sum)
    }

    pub fn squared_residual(&self) -> Result<f64> {
        Ok(self.processor.download(&self.squared)?[0])
    }

    /// Each unknown's id and value.
    pub fn solution(&self) -> Result<impl Iterator<Item = (u64, f64)>> {
        Ok(self.owned.iter().copied().zip(self.processor.download(&self.u)?))
    }
}

/// Adds up what each rank's `term` gives, and hands the total to `then`.
fn dot<P: Processor>(
    parts: &mut [Part<P>],
    term: fn(&mut Part<P>, &mut P::Array) -> Result<()>,
    then: fn(&mut Part<P>, &P::Array) -> Result<()>,
) -> Result<()> {
    let mut sums = Vec::new();
    for part in &mut *parts {
        let mut sum = part.sum.take().expect("the last dot product has ended");
        term(part, &mut sum)?;
        sums.push(part.endpoint.start_allreduce_in_place(sum, Op::Sum)?);
    }
    parts.iter_mut().zip(sums).try_for_each(|(part, sum)| {
        let sum = sum.finish()?;
        then(part, &sum).map(|()| part.sum = Some(sum))
    })
}

pub fn iterate<P: Processor>(parts: &mut [Part<P>]) -> Result<()> {
    let mut rounds = Vec::new();
    for Part { halo, processor, core, rim, direction, product, .. } in &mut *parts {
        let round = halo.start(direction)?;
        processor.multiply(core, direction, product)?; // overlaps the transfer
        rounds.push((round, processor, rim, direction, product));
    }
    for (round, processor, rim, direction, product) in rounds {
        round.finish(direction)?;
        processor.multiply(rim, direction, product)?;
    }
    dot(
        parts,
        |part, sum| part.processor.dot([&part.direction, &part.product], sum),
        |part, curvature| {
            part.processor.update(Update::Add, &mut part.u, &part.direction, [&part.squared, curvature])?;
            part.processor.update(Update::Subtract, &mut part.residual, &part.product, [&part.squared, curvature])
        },
    )?;
    dot(parts, Part::square_residual, |part, squared| {
        part.processor.update(Update::Turn, &mut part.direction, &part.residual, [squared, &part.squared])?;
        part.processor.copy(squared, &mut part.squared)
    })
}
