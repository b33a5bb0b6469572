//! Heat spreads over a plate that is cut into tiles, one for each rank, whose edges are traded through a
//! window: `mpiexec -n 4 target/release/examples/stencil`.
//!
//! Each rank also works out the whole plate alone, and its tile must agree with that to the last bit.

use ripstop::{Job, Layout, Window};

/// A tile is this many cells each way, inside a halo one cell wide.
const TILE: usize = 48;
const WIDTH: usize = TILE + 2;
const STEPS: usize = 200;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let job = Job::from_launcher()?;
    let rows = (1..=job.size().isqrt()).rfind(|&rows| job.size().is_multiple_of(rows)).unwrap_or(1);
    let columns = job.size() / rows;
    let (row, column) = (job.rank() / columns, job.rank() % columns);

    let plate_width = columns * TILE + 2;
    let mut plate = hot_spots(rows * TILE + 2, plate_width);
    let cut = |plate: &[f64]| -> Vec<f64> {
        let lines = plate.chunks(plate_width).skip(row * TILE).take(WIDTH);
        lines.flat_map(|line| &line[column * TILE..][..WIDTH]).copied().collect()
    };
    let mut tile = cut(&plate);

    // For each neighbour: its rank, our edge beside it as a start and a stride, and where that goes in its halo.
    let across = |y: usize| Layout::from(y * WIDTH + 1..y * WIDTH + 1 + TILE);
    let down = |x: usize| Layout::strided(WIDTH + x, 1, WIDTH, TILE);
    let neighbours = [
        (row > 0).then(|| (job.rank() - columns, WIDTH + 1, 1, across(TILE + 1))),
        (row + 1 < rows).then(|| (job.rank() + columns, TILE * WIDTH + 1, 1, across(0))),
        (column > 0).then(|| (job.rank() - 1, WIDTH + 1, WIDTH, down(TILE + 1))),
        (column + 1 < columns).then(|| (job.rank() + 1, WIDTH + TILE, WIDTH, down(0))),
    ];

    let mut window = Window::new(&job, &tile).await?;
    let mut epoch = window.fence().await?;
    for _ in 0..STEPS {
        tile = relax(&tile, WIDTH);
        epoch.write_local(0, &tile)?;
        epoch.fence().await?;
        for &(rank, start, stride, halo) in neighbours.iter().flatten() {
            let edge: Vec<f64> = tile[start..].iter().step_by(stride).take(TILE).copied().collect();
            epoch.put(rank, halo, &edge).await?;
        }
        epoch.fence().await?;
        epoch.read_local(0, &mut tile)?;
        plate = relax(&plate, plate_width);
    }
    epoch.close().await?;
    window.free().await?;

    anyhow::ensure!(interior(&tile).eq(interior(&cut(&plate))), "rank {}'s tile is wrong", job.rank());
    let heat = job.allreduce(interior(&tile).sum::<f64>(), |a, b| a + b).await?;
    if job.rank() == 0 {
        println!("ok: {STEPS} steps on {rows} x {columns} tiles leave {heat:.3} of heat");
    }
    Ok(())
}

fn hot_spots(height: usize, width: usize) -> Vec<f64> {
    (0..height * width).map(|cell| if cell % 97 == 0 { 100.0 } else { 0.0 }).collect()
}

/// One Jacobi step. The outermost cells stay as they are.
fn relax(grid: &[f64], width: usize) -> Vec<f64> {
    let mut next = grid.to_vec();
    for cell in (width..grid.len() - width).filter(|cell| (1..width - 1).contains(&(cell % width))) {
        next[cell] = (grid[cell - 1] + grid[cell + 1] + grid[cell - width] + grid[cell + width]) / 4.0;
    }
    next
}

fn interior(tile: &[f64]) -> impl Iterator<Item = f64> {
    tile.chunks(WIDTH).skip(1).take(TILE).flat_map(|line| &line[1..=TILE]).copied()
}
