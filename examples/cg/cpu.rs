//! The solver's arithmetic on the CPU.

use anyhow::Result;

use super::solver::{Processor, Rows, Update};

pub struct Cpu;

impl Processor for Cpu {
    type Array = Vec<f64>;
    type Matrix = Rows;

    fn upload(&self, values: Vec<f64>) -> Result<Vec<f64>> {
        Ok(values)
    }

    fn upload_matrix(&self, rows: Rows) -> Result<Rows> {
        Ok(rows)
    }

    fn download(&self, array: &Vec<f64>) -> Result<Vec<f64>> {
        Ok(array.clone())
    }

    fn copy(&self, from: &Vec<f64>, to: &mut Vec<f64>) -> Result<()> {
        to.copy_from_slice(from);
        Ok(())
    }

    fn multiply(&self, matrix: &Rows, x: &Vec<f64>, y: &mut Vec<f64>) -> Result<()> {
        for (&row, ends) in matrix.which.iter().zip(matrix.starts.windows(2)) {
            let entries = ends[0] as usize..ends[1] as usize;
            y[row as usize] = entries.map(|at| matrix.values[at] * x[matrix.columns[at] as usize]).sum();
        }
        Ok(())
    }

    fn dot(&mut self, [a, b]: [&Vec<f64>; 2], sum: &mut Vec<f64>) -> Result<()> {
        sum[0] = a.iter().zip(b).map(|(a, b)| a * b).sum();
        Ok(())
    }

    fn update(&self, how: Update, y: &mut Vec<f64>, x: &Vec<f64>, [top, bottom]: [&Vec<f64>; 2]) -> Result<()> {
        let ratio = if bottom[0] == 0.0 { 0.0 } else { top[0] / bottom[0] };
        for (y, x) in y.iter_mut().zip(x) {
            *y = match how {
                Update::Add => *y + ratio * x,
                Update::Subtract => *y - ratio * x,
                Update::Turn => x + ratio * *y,
            };
        }
        Ok(())
    }
}
