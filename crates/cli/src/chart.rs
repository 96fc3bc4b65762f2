//! The chart of `quotapool simulate`.

use plotters::prelude::*;
use quotapool_sim::replay::Summary;

use crate::simulate::rule_name;

const SIZE: (u32, u32) = (960, 680);
/// Okabe and Ito's colours, which survive colour blindness.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];

type Series = fn(&Summary) -> Vec<f64>;

pub fn draw(results: &[Summary]) -> anyhow::Result<String> {
    let panels: [(&str, Series); 2] = [
        ("Quota used, %", |run| run.quota_used_by_window.iter().map(|used| 100.0 * used).collect()),
        ("429s", |run| run.refused_by_window.clone()),
    ];
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    canvas.fill(&WHITE)?;
    for (area, (title, series)) in canvas.split_evenly((panels.len(), 1)).into_iter().zip(panels) {
        let windows = series(&results[0]).len();
        let highest = results.iter().flat_map(series).fold(1.0, f64::max);
        let mut chart = ChartBuilder::on(&area)
            .caption(title, ("sans-serif", 20))
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(56)
            // The last sixth is left clear for the legend.
            .build_cartesian_2d(0..windows + windows / 5 + 1, 0.0..1.05 * highest)?;
        chart.configure_mesh().light_line_style(TRANSPARENT).x_desc("window").draw()?;
        for (run, colour) in results.iter().zip(COLOURS) {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new((1..).zip(series(run)), style))?
                .label(rule_name(run.rule))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .draw()?;
    }
    drop(canvas);
    Ok(svg)
}
