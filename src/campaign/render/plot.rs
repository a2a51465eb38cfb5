//! SVG plots. They know numbers and names, and nothing of campaigns or benchmarks.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::campaign::interval::Estimate;
use crate::error::{Error, Result};
use crate::support::text::printable;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), DrawingAreaErrorKind<std::io::Error>>;

/// The first seven are Okabe and Ito's, which readers with any common colour blindness can tell apart.
const COLOURS: [RGBColor; 10] = [
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 114, 178),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
    RGBColor(136, 136, 136),
    RGBColor(51, 34, 136),
    RGBColor(153, 153, 51),
];
const GRID: RGBColor = RGBColor(228, 228, 228);
const FONT: (&str, u32) = ("sans-serif", 16);
/// About the width of one character of that font.
const CHARACTER: i32 = 8;

fn svg(size: (i32, i32), title: &str, draw: &dyn Fn(&Area) -> Drawn) -> Result<String> {
    let mut text = String::new();
    {
        let size = (size.0.max(20 + 9 * title.chars().count() as i32) as u32, size.1 as u32);
        let area = SVGBackend::with_string(&mut text, size).into_drawing_area();
        (area.fill(&WHITE))
            .and_then(|()| area.draw_text(&printable(title), &(FONT.0, 19).into(), (10, 10)))
            .and_then(|()| draw(&area))
            .and_then(|()| area.present())
            .map_err(|error| Error::Invalid(format!("cannot draw a plot: {error}")))?;
    }
    Ok(text)
}

fn label(area: &Area, text: &str, at: (i32, i32), side: HPos) -> Drawn {
    area.draw_text(&printable(text), &TextStyle::from(FONT).pos(Pos::new(side, VPos::Center)), at)
}

fn widest<'a>(names: impl Iterator<Item = &'a str>) -> i32 {
    CHARACTER * names.map(|name| printable(name).chars().count()).max().unwrap_or(0) as i32
}

/// A colour for each name, in the order of the names.
pub(super) struct Palette<'a>(pub Vec<&'a str>);

impl Palette<'_> {
    pub fn of(&self, name: &str) -> RGBColor {
        COLOURS[self.0.iter().position(|known| *known == name).unwrap_or(0) % COLOURS.len()]
    }

    pub fn css(&self, name: &str) -> String {
        let RGBColor(red, green, blue) = self.of(name);
        format!("#{red:02X}{green:02X}{blue:02X}")
    }
}

/// One line of a plot: shares, at positive values of x.
pub(super) struct Series<'a> {
    pub name: &'a str,
    pub colour: RGBColor,
    pub points: Vec<(f64, Estimate)>,
}

/// Lines with intervals, over a logarithmic x axis.
pub(super) fn lines(title: &str, [x_name, y_name]: [&str; 2], series: &[Series]) -> Result<String> {
    let logs = series.iter().flat_map(|series| &series.points).map(|(x, _)| x.log10());
    let (least, most) = logs.fold((f64::MAX, f64::MIN), |(a, b), x| (a.min(x), b.max(x)));
    let decades = (least + 1e-9).floor() - 0.3..(most - 1e-9).ceil() + 0.3;
    let legend = 60 + widest(series.iter().map(|series| series.name));
    svg((640 + legend, 400), title, &|area| {
        let (plot, legend) = area.split_horizontally(640);
        let mut chart = (ChartBuilder::on(&plot).margin(10).margin_top(44))
            .x_label_area_size(48)
            .y_label_area_size(68)
            .build_cartesian_2d(decades.clone(), -0.02..1.02)?;
        (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).label_style(FONT))
            .x_labels((decades.end - decades.start) as usize + 1)
            .x_label_formatter(&|x: &f64| {
                if x.fract() == 0.0 { format!("1e{}", x + 0.0) } else { String::new() }
            })
            .y_labels(6)
            .y_label_formatter(&|y: &f64| format!("{:.0}%", 100.0 * y.abs()))
            .x_desc(x_name)
            .y_desc(y_name)
            .draw()?;
        for (number, line) in series.iter().enumerate() {
            let colour = line.colour;
            // Lines that coincide stand a little apart, so that each can be seen.
            let shift =
                0.25 * (number as f64 - (series.len() - 1) as f64 / 2.0) / series.len() as f64;
            let points = line.points.iter().map(|(x, y)| (x.log10() + shift, *y));
            let path: Vec<_> = points.clone().map(|(x, y)| (x, y.value)).collect();
            let canvas = chart.plotting_area();
            canvas.draw(&PathElement::new(path, colour.stroke_width(2)))?;
            for (x, y) in points {
                canvas.draw(&PathElement::new(vec![(x, y.low), (x, y.high)], colour))?;
                canvas.draw(&Circle::new((x, y.value), 4, colour.filled()))?;
            }
            let y = 56 + 24 * number as i32;
            legend.draw(&Circle::new((14, y), 5, colour.filled()))?;
            label(&legend, line.name, (28, y), HPos::Left)?;
        }
        Ok(())
    })
}

/// A grid of shares. Each row has a name and its cells by column; columns run from high to low.
pub(super) fn heat_map(
    title: &str,
    columns: Range<u8>,
    rows: &[(&str, Vec<(u8, f64)>)],
) -> Result<String> {
    const CELL: i32 = 22;
    let (left, top) = (20 + widest(rows.iter().map(|row| row.0)), 96);
    let size =
        ((left + CELL * columns.len() as i32).max(440) + 20, top + CELL * rows.len() as i32 + 10);
    // The square root keeps rare failures visible.
    let shade = |share: f64| {
        let mix = |from: f64, to: f64| (from + (to - from) * share.sqrt()) as u8;
        RGBColor(mix(222.0, 165.0), mix(235.0, 15.0), mix(247.0, 21.0))
    };
    svg(size, title, &|area| {
        let square = |(x, y): (i32, i32), share| {
            area.draw(&Rectangle::new(
                [(x, y), (x + CELL - 1, y + CELL - 1)],
                shade(share).filled(),
            ))
        };
        for (share, x) in [0.0, 0.1, 0.5, 1.0].into_iter().zip((10..).step_by(76)) {
            square((x, 42), share)?;
            label(area, &format!("{:.0}%", 100.0 * share), (x + CELL + 4, 53), HPos::Left)?;
        }
        label(area, "blank: not struck", (320, 53), HPos::Left)?;
        label(area, "bit", (left - 8, top - 10), HPos::Right)?;
        let x = |column: u8| left + CELL * i32::from(columns.end - 1 - column);
        for column in columns.clone() {
            label(area, &column.to_string(), (x(column) + CELL / 2, top - 10), HPos::Center)?;
        }
        for ((name, cells), y) in rows.iter().zip((top..).step_by(CELL as usize)) {
            label(area, name, (left - 8, y + CELL / 2), HPos::Right)?;
            cells.iter().try_for_each(|&(column, share)| square((x(column), y), share))?;
        }
        Ok(())
    })
}

/// One row of [`bars`].
pub(crate) struct Bar<'a> {
    pub name: &'a str,
    pub length: f64,
    /// A second measure of the same thing, drawn as a point with its interval.
    pub mark: Estimate,
    pub note: String,
}

/// Horizontal bars from zero.
pub(crate) fn bars(title: &str, caption: &str, bars: &[Bar]) -> Result<String> {
    const ROW: i32 = 30;
    const WIDTH: i32 = 420;
    let ends =
        bars.iter().flat_map(|bar| [bar.length, bar.mark.low, bar.mark.value, bar.mark.high]);
    let (least, most) = (ends.filter(|end| end.is_finite()))
        .fold((0.0f64, 1e-9f64), |(least, most), end| (least.min(end), most.max(end)));
    let (left, top) = (24 + widest(bars.iter().map(|bar| bar.name)), 72);
    let (right, bottom) = (left + WIDTH + 12, top + ROW * bars.len() as i32);
    let x = |value: f64| {
        left + (f64::from(WIDTH) * (value.clamp(least, most) - least) / (most - least)) as i32
    };
    svg((right + widest(bars.iter().map(|bar| &*bar.note)) + 10, bottom + 10), title, &|area| {
        label(area, caption, (10, 48), HPos::Left)?;
        area.draw(&PathElement::new(vec![(x(0.0), top), (x(0.0), bottom)], BLACK))?;
        for (bar, y) in bars.iter().zip((top + ROW / 2..).step_by(ROW as usize)) {
            label(area, bar.name, (left - 12, y), HPos::Right)?;
            area.draw(&Rectangle::new(
                [(x(0.0), y - 9), (x(bar.length), y + 9)],
                COLOURS[5].filled(),
            ))?;
            area.draw(&PathElement::new(vec![(x(bar.mark.low), y), (x(bar.mark.high), y)], BLACK))?;
            area.draw(&Circle::new((x(bar.mark.value), y), 3, BLACK.filled()))?;
            label(area, &bar.note, (right, y), HPos::Left)?;
        }
        Ok(())
    })
}
