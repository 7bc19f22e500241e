//! `alltoallw`: `MPI_Neighbor_alltoallw` on a committed datatype for each region, called once a field.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::mem::MaybeUninit;

use bytemuck::Pod;
use selvedge::mpi::ffi;

use crate::bench::halo::cases::{Cells, Region};
use crate::bench::halo::team::{Contender, Team};

struct Graph {
    communicator: ffi::MPI_Comm,
    sends: Vec<ffi::MPI_Datatype>,
    receives: Vec<ffi::MPI_Datatype>,
}

/// Each rank must be a process.
pub fn contender<'a, T: Pod>(team: &Team<T>) -> Contender<'a> {
    let (regions, shape) = (team.case.regions(team.seat.world.process()), team.case.shape());
    let (sources, targets): (Vec<_>, Vec<_>) =
        regions.iter().map(|region| (region.from as i32, region.to as i32)).unzip();
    let (degree, mut communicator) = (regions.len() as i32, MaybeUninit::uninit());
    // SAFETY: the lists have `degree` entries, and the call writes the communicator.
    let communicator = unsafe {
        let (from, to, none, out) =
            (sources.as_ptr(), targets.as_ptr(), ffi::RSMPI_UNWEIGHTED(), communicator.as_mut_ptr());
        let (world, info) = (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_INFO_NULL);
        ffi::MPI_Dist_graph_create_adjacent(world, degree, from, none, degree, to, none, info, 0, out);
        communicator.assume_init()
    };
    let types =
        |cells: fn(&Region) -> &Cells| regions.iter().map(|r| datatype::<T>(shape, r.counts, cells(r))).collect();
    let graph = Graph { communicator, sends: types(|region| &region.send), receives: types(|region| &region.receive) };
    let (ones, zeros) = (vec![1; regions.len()], vec![0; regions.len()]);
    let addresses = |set| Vec::from_iter(team.ranks[0].fields.iter().map(|field| field.set(set).address()));
    let sets = Vec::from_iter((0..team.sets).map(addresses));
    Contender::new("alltoallw", move |set, _| {
        let Graph { communicator, sends, receives } = &graph;
        for array in sets[set].iter().map(|&address| address as *mut c_void) {
            let (counts, places) = (ones.as_ptr(), zeros.as_ptr());
            // SAFETY: the types lie within the array, and no send shares a byte with a receive.
            unsafe {
                ffi::MPI_Neighbor_alltoallw(
                    array,
                    counts,
                    places,
                    sends.as_ptr(),
                    array,
                    counts,
                    places,
                    receives.as_ptr(),
                    *communicator,
                )
            };
        }
        Ok(())
    })
}

fn datatype<T>(shape: [usize; 3], counts: [usize; 3], cells: &Cells) -> ffi::MPI_Datatype {
    let (ints, mut made) = (|values: [usize; 3]| values.map(|value| value as i32), MaybeUninit::uninit());
    // SAFETY: every array outlives its call, which writes the type.
    unsafe {
        let element = if size_of::<T>() == 4 { ffi::RSMPI_FLOAT } else { ffi::RSMPI_DOUBLE };
        match cells {
            Cells::Box { start } => {
                let (shape, counts, start, order) = (ints(shape), ints(counts), ints(*start), ffi::MPI_ORDER_C as i32);
                ffi::MPI_Type_create_subarray(
                    3,
                    shape.as_ptr(),
                    counts.as_ptr(),
                    start.as_ptr(),
                    order,
                    element,
                    made.as_mut_ptr(),
                )
            }
            Cells::List(list) => ffi::MPI_Type_create_indexed_block(
                list.len() as i32,
                1,
                list.as_ptr().cast(),
                element,
                made.as_mut_ptr(),
            ),
        };
        ffi::MPI_Type_commit(made.as_mut_ptr());
        made.assume_init()
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handles are ours.
        unsafe {
            self.sends.iter_mut().chain(&mut self.receives).for_each(|datatype| _ = ffi::MPI_Type_free(datatype));
            ffi::MPI_Comm_free(&mut self.communicator);
        }
    }
}
