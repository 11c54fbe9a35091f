//! Draws `top`. All text of users passes through `printable`.

use std::time::Duration;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Cell, Paragraph, Row as TableRow, Sparkline, Table, Wrap};
use unicode_width::UnicodeWidthStr;

use super::fetch::{Content, View};
use super::screen::{Pane, Screen};
use crate::cli::output::{Row, by_state, elapsed, plural, printable};
use crate::cli::why;
use crate::client::details::JobDetail;
use crate::messages::monitoring::{History, Point};
use crate::messages::views::{JobView, StatusView};
use crate::messages::why::Why;
use crate::model::spec::Stream;
use crate::model::state::Counts;
use crate::model::target::Action;
use crate::model::units::{format_duration, format_size};

const BAR: u64 = 10;
const WIDEST_COLUMN: usize = 20;

pub fn draw(frame: &mut Frame, screen: &mut Screen) {
    let is_listing = matches!(screen.pane.view, View::Jobs { .. } | View::Nodes { .. } | View::Actors);
    let chart_height = if is_listing { (frame.area().height / 5).min(8) } else { 0 };
    let heights = [
        Constraint::Length(2),
        Constraint::Length(chart_height),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ];
    let [head, charts, tabs, body, foot] = Layout::vertical(heights).areas(frame.area());
    if let Some(status) = &screen.status {
        frame.render_widget(Paragraph::new(totals(status)), head);
        draw_charts(frame, charts, &screen.history);
        draw_pane(frame, body, &mut screen.pane, status);
    }
    frame.render_widget(Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(title(screen)), tabs);
    frame.render_widget(footer(screen), foot);
}

fn plain(text: &str) -> Span<'static> {
    printable(text).into_owned().into()
}

fn colour(word: &str) -> Color {
    match word {
        "running" | "up" => Color::Cyan,
        "succeeded" => Color::Green,
        "failed" | "lost" | "benched" => Color::Red,
        "held" | "draining" | "drained" => Color::Yellow,
        _ => Color::Reset,
    }
}

fn totals(StatusView { nodes, queue, problems, .. }: &StatusView) -> Vec<Line<'static>> {
    let mut first = vec!["nodes ".dim()];
    first.extend(nodes.states.iter().map(|(state, count)| format!("{count} {state}  ").fg(colour(state.name()))));
    first.extend(nodes.states.is_empty().then(|| "none  ".into()));
    first.extend(["cpus ".dim(), format!("{}/{}  ", nodes.cpus_used, nodes.cpus).into()]);
    first.extend(["mem ".dim(), format!("{}/{}  ", format_size(nodes.mem_used), format_size(nodes.mem)).into()]);
    first.extend(if nodes.gpus > 0 {
        vec!["gpus ".dim(), format!("{}/{}", nodes.gpus_used, nodes.gpus).into()]
    } else {
        Vec::new()
    });
    let tasks =
        format!("{} running, {} waiting, {} held  ", queue.tasks.running, queue.tasks.waiting, queue.tasks.held);
    let mut second = vec!["jobs ".dim(), format!("{}  ", queue.jobs).into(), "tasks ".dim(), tasks.into()];
    second.extend(
        (!problems.is_empty())
            .then(|| format!("{}: see doctor", plural(problems.len() as u64, "problem")).red().bold()),
    );
    vec![first.into(), second.into()]
}

fn draw_charts(frame: &mut Frame, area: Rect, history: &History) {
    type Chart = (&'static str, Color, fn(&Point) -> Option<f64>, fn(f64) -> String);
    let charts: [Chart; 3] = [
        ("tasks/s", Color::Green, |point| Some(point.succeeded + point.failed), |rate| format!("{rate:.0}")),
        (
            "start latency",
            Color::Magenta,
            |point| point.start_median_seconds,
            |seconds| format_duration(Duration::from_secs_f64(seconds)),
        ),
        ("cpus used", Color::Cyan, |point| Some(point.cpus_used), |cpus| format!("{cpus:.0}")),
    ];
    let areas = Layout::horizontal([Constraint::Fill(1); 3]).spacing(2).areas::<3>(area);
    for ((name, colour, read, format), area) in charts.into_iter().zip(areas) {
        let latest = history.points.iter().rev().find_map(read).map_or("-".into(), format);
        let mut bars: Vec<u64> =
            history.points.iter().rev().map(|point| (read(point).unwrap_or(0.0) * 1e6) as u64).collect();
        bars.resize(area.width.into(), 0);
        bars.reverse();
        let block = Block::new().title(Line::from(vec![format!("{name} ").dim(), latest.bold()]));
        frame.render_widget(Sparkline::default().block(block).data(bars).fg(colour), area);
    }
}

fn title(screen: &Screen) -> Line<'static> {
    let Pane { view, search, pages, next, .. } = &screen.pane;
    let tab =
        |(at, name): (usize, &'static str)| if at == screen.tab() { name.reversed().bold() } else { name.not_dim() };
    let mut spans: Vec<Span> = [" 1 jobs ", " 2 nodes ", " 3 actors "].into_iter().enumerate().map(tab).collect();
    let place = match view {
        View::Jobs { finished_too } => if *finished_too { "all, the newest first" } else { "unfinished" }.into(),
        View::Nodes { troubled_only } => if *troubled_only { "not up" } else { "all" }.into(),
        View::Actors => "mailboxes".into(),
        View::Job { id, only } => format!("job {id}, {} tasks", only.map_or("all", |state| state.name())),
        View::Node(name) => format!("node {name}"),
        View::Output { job, index, stream } => {
            format!("{} of {job}.{index}", if *stream == Stream::Stdout { "stdout" } else { "stderr" })
        }
    };
    let page = (!pages.is_empty() || next.is_some()).then(|| format!(", page {}", pages.len() + 1));
    let search = (!search.is_empty()).then(|| format!(", with \"{search}\""));
    spans.push(plain(&format!(" {place}{}{} ", search.unwrap_or_default(), page.unwrap_or_default())).not_dim());
    spans.into()
}

fn footer(screen: &Screen) -> Line<'static> {
    let keys = match screen.pane.view {
        View::Jobs { .. } => "enter open  c cancel  r retry  a all/unfinished  / search  tab next  q quit",
        View::Nodes { .. } => "enter open  a all/not up  / search  tab next  q quit",
        View::Actors => "tab next  q quit",
        View::Job { .. } => "enter output  c cancel job  r retry  a all/running/failed  esc back  q quit",
        View::Node(_) => "enter open job  c cancel job  esc back  q quit",
        View::Output { .. } => "up/down scroll  a stdout/stderr  c cancel job  esc back  q quit",
    };
    match (screen.question, &screen.trouble) {
        (Some((Action::Cancel, job)), _) => format!("cancel all of job {job}? y/n").yellow().bold(),
        (Some((_, job)), _) => format!("retry the failed and cancelled tasks of job {job}? y/n").yellow().bold(),
        _ if screen.is_searching => plain(&format!("search: {}_", screen.pane.search)),
        (_, Some(trouble)) => plain(trouble).red(),
        _ if !screen.message.is_empty() => plain(&screen.message).bold(),
        _ => keys.dim(),
    }
    .into()
}

fn draw_pane(frame: &mut Frame, area: Rect, pane: &mut Pane, status: &StatusView) {
    let (above, (header, rows), if_empty) = match &pane.content {
        None => return,
        Some(Err(cause)) => return frame.render_widget(Paragraph::new(plain(cause)).wrap(Wrap::default()), area),
        Some(Ok(Content::Output(text))) => return draw_output(frame, area, text, &mut pane.row),
        Some(Ok(Content::Jobs(jobs))) => (Vec::new(), job_rows(jobs), "no jobs"),
        Some(Ok(Content::Nodes(nodes))) => (Vec::new(), rows_of(nodes, "LIMITS"), "no nodes"),
        Some(Ok(Content::Actors)) => (Vec::new(), rows_of(&status.actors, ""), ""),
        Some(Ok(Content::Job(job, tasks))) => {
            (describe_job(&job.0, &job.1), rows_of(tasks, "STARTED"), "no such tasks")
        }
        Some(Ok(Content::Node(node))) => {
            (vec![plain(&node.node.cells().join("  ")).bold().into()], rows_of(&node.tasks, ""), "no running tasks")
        }
    };
    let [top, rest] =
        Layout::vertical([Constraint::Length((above.len() as u16).min(area.height / 2)), Constraint::Fill(1)])
            .areas(area);
    frame.render_widget(Paragraph::new(above), top);
    if rows.is_empty() {
        return frame.render_widget(if_empty.dim(), rest);
    }
    let width =
        |at: usize| rows.iter().map(|row| printable(&row[at]).width()).chain([header[at].len()]).max().unwrap_or(0);
    let widths = (0..header.len() - 1)
        .map(|at| Constraint::Length(width(at).min(WIDEST_COLUMN) as u16))
        .chain([Constraint::Fill(1)]);
    let cell = |(text, title): (&String, &&str)| {
        Cell::from(plain(text).fg(if *title == "STATE" { colour(text) } else { Color::Reset }))
    };
    let table = Table::new(rows.iter().map(|row| TableRow::new(row.iter().zip(&header).map(cell))), widths);
    pane.row = pane.row.min(rows.len() - 1);
    pane.table.select(Some(pane.row));
    let table = table.header(TableRow::new(header.clone()).dim()).row_highlight_style(Style::new().reversed());
    frame.render_stateful_widget(table, rest, &mut pane.table);
}

type Rows = (Vec<&'static str>, Vec<Vec<String>>);

/// As the listings have them, but for one column that a narrow screen can spare.
fn rows_of<T: Row>(items: &[T], spared: &str) -> Rows {
    let kept = |item: &T| {
        item.cells().into_iter().zip(T::HEADER).filter(|(_, title)| **title != spared).map(|(cell, _)| cell).collect()
    };
    (T::HEADER.iter().copied().filter(|title| *title != spared).collect(), items.iter().map(kept).collect())
}

fn progress(tasks: Counts) -> String {
    let (ended, total) = (tasks.total - tasks.unfinished(), tasks.total.max(1));
    let (done, begun) = (ended * BAR / total, ((ended + tasks.running) * BAR).div_ceil(total));
    let bar: String = (0..BAR)
        .map(|at| {
            if at < done {
                '█'
            } else if at < begun {
                '▒'
            } else {
                '·'
            }
        })
        .collect();
    format!("{bar} {:>3}%", ended * 100 / total)
}

fn job_rows(jobs: &[JobView]) -> Rows {
    let row = |job: &JobView| {
        let failed = (job.tasks.failed > 0).then(|| format!(", {} failed", job.tasks.failed));
        let reason = job.reason.filter(|_| job.tasks.running == 0).map(|reason| format!(", {reason}"));
        let tasks = format!("{}/{}", job.tasks.total - job.tasks.unfinished(), job.tasks.total);
        let tasks = [Some(tasks), failed, reason].into_iter().flatten().collect();
        let time = elapsed(job.started_at, job.finished_at);
        vec![
            job.id.to_string(),
            job.name.clone(),
            job.user.clone(),
            job.state.to_string(),
            time,
            progress(job.tasks),
            tasks,
        ]
    };
    (vec!["ID", "NAME", "USER", "STATE", "TIME", "PROGRESS", "TASKS"], jobs.iter().map(row).collect())
}

fn describe_job(job: &JobDetail, why: &Why) -> Vec<Line<'static>> {
    let (view, (headline, fields)) = (&job.view, why::describe(why.clone(), "it"));
    let mut lines = vec![
        Line::from(vec![plain(&view.name).bold(), plain(&format!(" of {}: {}", view.user, job.command.join(" ")))]),
        format!("{}  {}", progress(view.tasks), by_state(view.tasks)).into(),
        plain(&headline).fg(colour(view.state.name())).into(),
    ];
    lines.extend(
        fields.iter().map(|(label, text)| Line::from(vec![format!("{label:7}").dim(), " ".into(), plain(text)])),
    );
    lines
}

fn without_colours(line: &str) -> String {
    let mut pieces = line.split("\x1b[");
    let first = pieces.next();
    let after_code = pieces.map(|piece| piece.split_once(|c| ('@'..='~').contains(&c)).map_or("", |(_, text)| text));
    first.into_iter().chain(after_code).collect()
}

/// Long lines are folded, and of one that was written over, as a progress bar does, the last state is shown.
fn draw_output(frame: &mut Frame, area: Rect, text: &str, below: &mut usize) {
    let mut lines = Vec::new();
    for line in
        text.lines().map(|line| line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or("").replace('\t', "    "))
    {
        let mut column = usize::MAX / 2;
        lines.extend(line.is_empty().then(String::new));
        for letter in printable(&without_colours(&line)).chars() {
            let width = unicode_width::UnicodeWidthChar::width(letter).unwrap_or(0);
            column += width;
            if column > usize::from(area.width) {
                lines.push(String::new());
                column = width;
            }
            lines.last_mut().into_iter().for_each(|last| last.push(letter));
        }
    }
    let top = lines.len().saturating_sub(area.height.into());
    *below = top.min(*below);
    let shown: Vec<Line> = lines.drain(top - *below..).take(area.height.into()).map(Into::into).collect();
    frame
        .render_widget(Paragraph::new(if text.is_empty() { vec![Line::from("no output").dim()] } else { shown }), area);
}
