//! The builds of `kernels/copy.cu`: portable ones that are embedded, and specialised ones from NVRTC.

use std::sync::Arc;

use super::disk::read_or_compile;
use super::memo::Memo;
use super::shape::Shape;
use super::table::{Encoded, Table};
use crate::cuda::{Context, Module, Resident};
use crate::error::{ErrorKind, Result};

/// What goes before the source of each kernel.
pub(super) const HEADERS: &str =
    concat!(include_str!("../../../kernels/signal.cuh"), include_str!("../../../kernels/arithmetic.cuh"));
const SOURCE: &str = include_str!("../../../kernels/copy.cu");
const PLAIN: &str = include_str!(concat!(env!("OUT_DIR"), "/plain.ptx"));
const FULL: &str = include_str!(concat!(env!("OUT_DIR"), "/full.ptx"));

/// The size of the parameters that every build is compiled for.
pub(super) const MAX_ARGUMENT_WORDS: usize = 512;
/// How many shapes get code of their own. More would be slow to compile and to fetch.
const MAX_CONSTANT_SHAPES: usize = 32;

pub(super) type Loaded = Arc<Resident<Module>>;

static MODULES: Memo<Variant, Loaded> = Memo::new();

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Build {
    /// Copies through strides and index lists, with few registers.
    Plain,
    /// Adds sequences, 64-bit indices, transposes and arithmetic.
    Full,
    /// With what goes before the source.
    Specialised(Arc<str>),
}

/// How a kernel takes its table. Both are set in the PTX when it is loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Fit {
    pub argument_words: usize,
    pub is_in_memory: bool,
}

/// A build, as one module of one context.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Variant {
    pub context: Context,
    pub fit: Fit,
    pub build: Build,
}

/// How many of the table's shapes, from the first on, a specialised build has as constants.
pub(super) fn constant_shapes(table: &Table) -> usize {
    table.shapes.iter().take(MAX_CONSTANT_SHAPES).take_while(|shape| !shape.is_data).count()
}

/// A balanced tree of tests on a job's shape, given each case's first position and its code.
fn dispatch(cases: &[(usize, String)]) -> String {
    match cases.split_at(cases.len() / 2) {
        ([], only) => only[0].1.clone(),
        (earlier, others) => format!("BELOW({}, {}, {})", others[0].0, dispatch(earlier), dispatch(others)),
    }
}

impl Build {
    pub fn portable(table: &Table) -> Build {
        if table.shapes.iter().all(Shape::is_plain) { Build::Plain } else { Build::Full }
    }

    /// Shapes become constants where they can. Sizes, offsets and bases stay data, so the ranks of a job, and
    /// messages of any length, share one kernel.
    pub fn specialised(table: &Table, encoded: &Encoded) -> Build {
        let (constant, rest) = table.shapes.split_at(constant_shapes(table));
        let table_driven = rest.iter().map(|shape| if shape.is_plain() { 1 } else { 2 }).max().unwrap_or(0);
        let mut definitions = format!("#define TABLE_DRIVEN {table_driven}\n");
        definitions += &format!("#define HAS_WIDE_JOBS {}\n", encoded.wide_jobs > 0);
        if !constant.is_empty() {
            let words: String =
                constant.iter().flat_map(|shape| &shape.words).map(|word| format!("{word:#x},")).collect();
            let positions = table.positions();
            let mut cases = Vec::from_iter(constant.iter().zip(&positions).map(|(shape, &at)| {
                (at, format!("SHAPE({at}, {}, {})", shape.depth().max(1), 16 / shape.scalar.max(1)))
            }));
            cases.extend(rest.first().map(|_| (positions[constant.len()], "FROM_TABLE".into())));
            definitions += &format!("#define CONSTANT_WORDS {words}\n#define CONSTANT_SHAPES {}\n", dispatch(&cases));
        }
        Build::Specialised(definitions.into())
    }
}

impl Variant {
    /// The kernel, if it is loaded.
    pub fn cached(&self) -> Option<Loaded> {
        MODULES.peek(self.clone())
    }

    pub fn load(&self) -> Result<Loaded> {
        MODULES.get(self.clone(), || {
            // The driver copies all of the declared parameters at each launch. The kernel never depends on their size.
            let declared = |words: usize| format!("selvedge_copy_param_0[{}]", 8 * words);
            let place = |is_in_memory: bool| format!("{}; // table in memory", u8::from(is_in_memory));
            let (declaration, constant) = (declared(self.fit.argument_words), place(self.fit.is_in_memory));
            let ptx =
                self.ptx()?.replace(&declared(MAX_ARGUMENT_WORDS), &declaration).replace(&place(false), &constant);
            if !ptx.contains(&declaration) || !ptx.contains(&constant) {
                let cause = "the PTX declares its parameter or its table in an unknown way".into();
                return Err(ErrorKind::System { action: "load a kernel".into(), cause }.into());
            }
            let module = Module::load(&self.context, &ptx, c"selvedge_copy")?;
            Ok(Arc::new(Resident::new(&self.context, module, ptx.len())))
        })
    }

    pub fn ptx(&self) -> Result<Arc<str>> {
        static COMPILED: Memo<(u32, Arc<str>), Arc<str>> = Memo::new();
        let definitions = match &self.build {
            Build::Plain => return Ok(PLAIN.into()),
            Build::Full => return Ok(FULL.into()),
            Build::Specialised(definitions) => definitions,
        };
        // The source uses nothing newer, and 7.5 is the oldest target that NVRTC 13 knows.
        let target = self.context.capability()?.min(75);
        COMPILED.get((target, definitions.clone()), || {
            let source =
                format!("#define ARGUMENT_WORDS {MAX_ARGUMENT_WORDS}\n{definitions}#line 1\n{HEADERS}{SOURCE}");
            read_or_compile(&source, target).map(Arc::from)
        })
    }
}
