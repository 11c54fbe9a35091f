//! Where the user is in `top`, and what each key does.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::widgets::TableState;

use super::fetch::{Content, Fetched, View, Wanted};
use crate::client::ClientError;
use crate::messages::monitoring::History;
use crate::messages::views::StatusView;
use crate::model::ids::JobId;
use crate::model::spec::Stream;
use crate::model::state::State;
use crate::model::target::Action;

const TABS: [View; 3] = [View::Jobs { finished_too: false }, View::Nodes { troubled_only: false }, View::Actors];
const TASK_FILTERS: [Option<State>; 4] = [None, Some(State::Running), Some(State::Failed), None];
const LEAP: isize = 10;

pub enum Step {
    Stay,
    Act(Action, JobId),
    Quit,
}

pub struct Pane {
    pub view: View,
    pub search: String,
    /// Where each of the pages before this one ends.
    pub pages: Vec<String>,
    pub next: Option<String>,
    /// None until it has been fetched.
    pub content: Option<Result<Content, String>>,
    /// In output, how many lines lie below the screen.
    pub row: usize,
    pub table: TableState,
}

impl From<View> for Pane {
    fn from(view: View) -> Self {
        Self {
            view,
            search: String::new(),
            pages: Vec::new(),
            next: None,
            content: None,
            row: 0,
            table: TableState::default(),
        }
    }
}

pub struct Screen {
    pub pane: Pane,
    /// Those that Esc goes back to.
    behind: Vec<Pane>,
    pub status: Option<StatusView>,
    pub history: History,
    /// Why what is shown is out of date.
    pub trouble: Option<String>,
    pub message: String,
    pub is_searching: bool,
    /// What waits for a yes.
    pub question: Option<(Action, JobId)>,
}

impl Default for Screen {
    fn default() -> Self {
        let (behind, status, history, trouble, message, is_searching, question) = Default::default();
        Self { pane: TABS[0].clone().into(), behind, status, history, trouble, message, is_searching, question }
    }
}

impl Pane {
    fn rows(&self) -> usize {
        match &self.content {
            Some(Ok(Content::Jobs(jobs))) => jobs.len(),
            Some(Ok(Content::Nodes(nodes))) => nodes.len(),
            Some(Ok(Content::Job(_, tasks))) => tasks.len(),
            Some(Ok(Content::Node(node))) => node.tasks.len(),
            // Drawing knows how many there are.
            Some(Ok(Content::Actors | Content::Output(_))) => usize::MAX,
            _ => 0,
        }
    }

    fn job(&self) -> Option<JobId> {
        match (&self.view, &self.content) {
            (View::Job { id: job, .. } | View::Output { job, .. }, _) => Some(*job),
            (_, Some(Ok(Content::Jobs(jobs)))) => Some(jobs.get(self.row)?.id),
            (_, Some(Ok(Content::Node(node)))) => Some(node.tasks.get(self.row)?.job),
            _ => None,
        }
    }

    fn opened(&self) -> Option<View> {
        match self.content.as_ref()?.as_ref().ok()? {
            Content::Jobs(_) | Content::Node(_) => Some(View::Job { id: self.job()?, only: None }),
            Content::Nodes(nodes) => Some(View::Node(nodes.get(self.row)?.name.clone())),
            Content::Job(_, tasks) => tasks.get(self.row).map(|task| View::Output {
                job: task.job,
                index: task.index,
                stream: Stream::Stdout,
            }),
            Content::Actors | Content::Output(_) => None,
        }
    }

    /// Past either end of a page lies the next.
    fn scroll(&mut self, down: isize) {
        let down = if matches!(self.view, View::Output { .. }) { down.saturating_neg() } else { down };
        let last = self.rows().saturating_sub(1);
        match self.next.take_if(|_| down > 0 && self.row >= last) {
            Some(next) => self.turn(|pages| pages.push(next), 0),
            None if down < 0 && self.row == 0 && !self.pages.is_empty() => {
                self.turn(|pages| drop(pages.pop()), usize::MAX)
            }
            None => self.row = self.row.saturating_add_signed(down).min(last),
        }
    }

    fn turn(&mut self, change: impl FnOnce(&mut Vec<String>), row: usize) {
        change(&mut self.pages);
        (self.content, self.next, self.row, self.table) = (None, None, row, TableState::default());
    }

    fn vary(&mut self) {
        match &mut self.view {
            View::Jobs { finished_too: flag } | View::Nodes { troubled_only: flag } => *flag = !*flag,
            View::Job { only, .. } => {
                *only = TASK_FILTERS.into_iter().skip_while(|filter| filter != only).nth(1).flatten()
            }
            View::Output { stream, .. } => {
                *stream = if *stream == Stream::Stdout { Stream::Stderr } else { Stream::Stdout }
            }
            View::Actors | View::Node(_) => return,
        }
        self.turn(Vec::clear, 0);
    }
}

impl Screen {
    pub fn wanted(&self) -> Wanted {
        Wanted {
            view: self.pane.view.clone(),
            search: self.pane.search.clone(),
            after: self.pane.pages.last().cloned(),
        }
    }

    pub fn take(&mut self, fetched: Result<Fetched, ClientError>) {
        self.trouble = fetched.as_ref().err().map(ToString::to_string);
        let Ok(Fetched { status, history, content, next }) = fetched else { return };
        // The bar stays on its job while others come and go.
        let (selected, pane) = (self.pane.job(), &mut self.pane);
        if let Ok(Content::Jobs(jobs)) = &content {
            pane.row = jobs.iter().position(|job| Some(job.id) == selected).unwrap_or(pane.row);
        }
        (self.status, self.history, pane.content, pane.next) = (Some(status), history, Some(content), next);
        pane.row = pane.row.min(pane.rows().saturating_sub(1));
    }

    pub fn tab(&self) -> usize {
        let root = std::mem::discriminant(&self.behind.first().unwrap_or(&self.pane).view);
        TABS.iter().position(|tab| std::mem::discriminant(tab) == root).unwrap_or(0)
    }

    fn go_to_tab(&mut self, tab: usize) {
        self.behind.clear();
        self.pane = TABS[tab % TABS.len()].clone().into();
    }

    pub fn press(&mut self, key: KeyEvent) -> Step {
        self.message.clear();
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return if key.code == KeyCode::Char('c') { Step::Quit } else { Step::Stay };
        }
        if let Some((action, job)) = self.question.take() {
            return if key.code == KeyCode::Char('y') { Step::Act(action, job) } else { Step::Stay };
        }
        if self.is_searching {
            self.type_in(key.code);
            return Step::Stay;
        }
        match key.code {
            KeyCode::Char('q') => return Step::Quit,
            KeyCode::Char(digit @ '1'..='3') => self.go_to_tab(digit as usize - '1' as usize),
            KeyCode::Tab => self.go_to_tab(self.tab() + 1),
            KeyCode::Down | KeyCode::Char('j') => self.pane.scroll(1),
            KeyCode::Up | KeyCode::Char('k') => self.pane.scroll(-1),
            KeyCode::PageDown | KeyCode::Char(' ') => self.pane.scroll(LEAP),
            KeyCode::PageUp => self.pane.scroll(-LEAP),
            KeyCode::End => self.pane.scroll(isize::MAX),
            KeyCode::Home => self.pane.scroll(isize::MIN),
            KeyCode::Enter | KeyCode::Right => {
                let opened = self.pane.opened();
                self.behind.extend(opened.map(|view| std::mem::replace(&mut self.pane, view.into())));
            }
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => match self.behind.pop() {
                Some(pane) => self.pane = pane,
                None if !self.pane.search.is_empty() => self.type_in(KeyCode::Esc),
                None => {}
            },
            KeyCode::Char('a') => self.pane.vary(),
            KeyCode::Char('/') => self.is_searching = matches!(self.pane.view, View::Jobs { .. } | View::Nodes { .. }),
            KeyCode::Char('c') => self.question = self.pane.job().map(|job| (Action::Cancel, job)),
            KeyCode::Char('r') => self.question = self.pane.job().map(|job| (Action::Retry, job)),
            _ => {}
        }
        Step::Stay
    }

    fn type_in(&mut self, key: KeyCode) {
        self.is_searching = !matches!(key, KeyCode::Enter | KeyCode::Esc);
        match key {
            KeyCode::Char(letter) => self.pane.search.push(letter),
            KeyCode::Backspace if self.pane.search.pop().is_some() => {}
            KeyCode::Esc if !self.pane.search.is_empty() => self.pane.search.clear(),
            _ => return,
        }
        self.pane.turn(Vec::clear, 0);
    }
}
