//! Figures, as a Markdown table.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Table {
    titles: Vec<&'static str>,
    rows: Vec<Row>,
}

struct Row {
    work: String,
    unit: &'static str,
    /// By column.
    figures: Vec<Option<f64>>,
}

/// Adds figures to a table's last column.
pub struct Column<'a>(&'a mut Table);

impl Table {
    pub fn column(&mut self, title: &'static str) -> Column<'_> {
        self.titles.push(title);
        Column(self)
    }
}

impl Column<'_> {
    pub fn add(&mut self, work: &str, figure: f64, unit: &'static str) {
        let Table { titles, rows } = self.0;
        eprintln!(
            "{}: {work}: {}",
            titles[titles.len() - 1],
            with_unit(figure, unit)
        );
        let index = rows.iter().position(|row| row.work == work).unwrap_or_else(|| {
            rows.push(Row {
                work: work.into(),
                unit,
                figures: Vec::new(),
            });
            rows.len() - 1
        });
        rows[index].figures.resize(titles.len() - 1, None);
        rows[index].figures.push(Some(figure));
    }

    pub fn add_median(&mut self, work: &str, mut times: Vec<Duration>) {
        times.sort();
        self.add(work, times[times.len() / 2].as_secs_f64() * 1000.0, "ms");
    }
}

/// Each other column also says what share of its figure the first column's is.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Work | {} |\n|---|{}",
            self.titles.join(" | "),
            "---|".repeat(self.titles.len())
        )?;
        for Row { work, unit, figures } in &self.rows {
            write!(f, "| {work} |")?;
            for column in 0..self.titles.len() {
                if let Some(figure) = figures.get(column).copied().flatten() {
                    write!(f, " {}", with_unit(figure, unit))?;
                    if let Some(first) = figures[0].filter(|_| column > 0 && figure > 0.0) {
                        write!(f, " ({}×)", rounded(first / figure))?;
                    }
                }
                write!(f, " |")?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

fn with_unit(figure: f64, unit: &str) -> String {
    match unit {
        "" => rounded(figure),
        "ms" if figure >= 1000.0 => with_unit(figure / 1000.0, "s"),
        _ => format!("{} {unit}", rounded(figure)),
    }
}

fn rounded(figure: f64) -> String {
    let decimals = match figure.abs() {
        0.0 | 100.0.. => 0,
        3.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{figure:.decimals$}")
}
