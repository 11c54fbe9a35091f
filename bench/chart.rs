//! Draws docs/peers.svg from the tables in the docs, so that the two cannot differ.

use std::fmt::Write;

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");
/// How each row of the tables begins, and its label.
const ROWS: [(&str, &str); 12] = [
    ("| 6,000 × /bin/true, 4 slots, tasks/s", "short tasks on 4 slots"),
    ("| 1,000,000 no-op tasks on 8 nodes", "tasks that start no process"),
    ("| 2,000 waiting single jobs", "a backlog of single jobs"),
    ("| a chain of 1,000", "a chain of jobs"),
    ("| ten submits on 50 idle slots", "from submit to start"),
    ("| `run -- /bin/true`, idle cluster", "submit and wait, after a pause"),
    ("| 300 submits in a row", "submits in a row"),
    ("| syncs of 10 ms: submits in a row", "the same, on a slow disk"),
    ("| 300 × 1,000 waiting tasks", "cancel 300,000 tasks"),
    ("| `sbatch` array of 1,500", "an sbatch array"),
    ("| `srun true`", "srun"),
    ("| `squeue`, 5,000 jobs", "squeue of 5,000 jobs"),
];
const ROW_HEIGHT: usize = 26;

/// The peer, and how many times better dunlin is.
fn read(tables: &str, beginning: &str) -> (String, f64) {
    let row = tables.lines().find(|line| line.starts_with(beginning)).expect("the docs have this row");
    let cells = Vec::from_iter(row.split('|').map(str::trim));
    let ratio: f64 = cells[4].parse().expect("a ratio");
    let peer = cells[3].split([' ', '\'']).next().unwrap_or_default();
    (peer.into(), if cells[5].starts_with('≥') { ratio } else { 1.0 / ratio })
}

pub fn draw() -> std::io::Result<()> {
    let tables = std::fs::read_to_string(format!("{DOCS}/performance.md"))?
        + &std::fs::read_to_string(format!("{DOCS}/scaling.md"))?;
    let (x_of, bottom) = (|times: f64| 400.0 + 60.0 * times.log2(), 44 + ROWS.len() * ROW_HEIGHT);
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 860 {}' font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='16' y='26' font-size='15' font-weight='bold'>dunlin's speed as a multiple of its peer's</text>\n",
        bottom + 30
    );
    for times in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let (x, colour) = (x_of(times), if times == 1.0 { "#222" } else { "#ddd" });
        let _ = writeln!(svg, "<path d='M{x} 40V{bottom}' stroke='{colour}'/>");
        let _ = writeln!(svg, "<text x='{x}' y='{}' text-anchor='middle' fill='#666'>{times}×</text>", bottom + 18);
    }
    for (at, (beginning, label)) in ROWS.into_iter().enumerate() {
        let ((peer, times), top) = (read(&tables, beginning), 46 + at * ROW_HEIGHT);
        let (left, right, line) = (x_of(times.min(1.0)), x_of(times.max(1.0)), top + 14);
        let colour = if times >= 1.0 { "#2a6fb0" } else { "#c8553d" };
        let _ = writeln!(svg, "<text x='16' y='{line}'>{label}</text>");
        let _ =
            writeln!(svg, "<rect x='{left:.0}' y='{top}' width='{:.0}' height='18' fill='{colour}'/>", right - left);
        let _ = writeln!(svg, "<text x='{:.0}' y='{line}'>{times:.1}× {peer}</text>", right + 6.0);
    }
    std::fs::write(format!("{DOCS}/peers.svg"), svg + "</svg>\n")
}
