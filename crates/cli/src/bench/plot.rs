//! The figures as an SVG picture: a panel for each case, and a line for each path and library.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::plan::size_name;
use super::report::Figure;

const PANEL: (u32, u32) = (520, 380);
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub fn draw(figures: &[Figure], path: &Path) -> Result<()> {
    let mut cases = Vec::new();
    for figure in figures {
        if !cases.contains(&figure.case) {
            cases.push(figure.case);
        }
    }
    let (columns, rows) = (cases.len().min(2), cases.len().div_ceil(2));
    let mut text = String::new();
    {
        let picture = SVGBackend::with_string(&mut text, (PANEL.0 * columns as u32, PANEL.1 * rows as u32));
        let picture = picture.into_drawing_area();
        picture.fill(&WHITE)?;
        for (panel, case) in picture.split_evenly((rows, columns)).iter().zip(cases) {
            draw_panel(panel, &figures.iter().filter(|figure| figure.case == case).collect::<Vec<_>>())?;
        }
        picture.present()?;
    }
    std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

fn draw_panel(panel: &DrawingArea<SVGBackend<'_>, Shift>, figures: &[&Figure]) -> Result<()> {
    let streamed = figures[0].is_streamed();
    let point = |figure: &Figure, theirs: bool| {
        let nanoseconds = if theirs { figure.against? } else { figure.ripstop }.median;
        Some((
            figure.size as f64,
            if streamed { figure.size as f64 / nanoseconds } else { nanoseconds / 1e3 },
        ))
    };
    let points = || figures.iter().flat_map(|figure| [point(figure, false), point(figure, true)]).flatten();
    let span = |axis: fn((f64, f64)) -> f64| {
        points().map(axis).fold(f64::MAX, f64::min) / 1.3..points().map(axis).fold(0.0, f64::max) * 1.3
    };
    let mut chart = ChartBuilder::on(panel)
        .caption(figures[0].case.to_string(), ("sans-serif", 18))
        .margin(12)
        .x_label_area_size(30)
        .y_label_area_size(60)
        .build_cartesian_2d(
            span(|point| point.0).log_scale().base(16.0),
            span(|point| point.1).log_scale(),
        )?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|size| size_name(size.round() as usize))
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .y_desc(if streamed { "GB/s (higher is better)" } else { "µs (lower is better)" })
        .draw()?;
    for (path, colour) in figures.chunk_by(|a, b| a.transport == b.transport).zip(COLOURS.iter().cycle()) {
        for (theirs, name, style) in
            [(false, "ripstop", colour.stroke_width(3)), (true, "against", colour.stroke_width(1))]
        {
            let line: Vec<_> = path.iter().filter_map(|figure| point(figure, theirs)).collect();
            if !line.is_empty() {
                let dots = u32::from(line.len() < 8) * 3;
                chart
                    .draw_series(LineSeries::new(line, style).point_size(dots))?
                    .label(format!("{name}, {}", path[0].transport))
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            }
        }
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE).draw()?)
}
