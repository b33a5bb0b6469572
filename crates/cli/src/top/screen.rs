//! The live view: the overview above, and the details of one row below.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Borders, List, ListState, Paragraph, Wrap};
use ratatui::{DefaultTerminal, Frame};

const REFRESH: Duration = Duration::from_secs(1);
/// How long a key is waited for before looking for a new survey.
const GLANCE: Duration = Duration::from_millis(100);
const KEYS: &str = "Up/Down choose   PgUp/PgDn/Left/Right scroll   p pause   q quit";
const SIDE_STEP: u16 = 20;

/// One survey.
pub trait Page: Send + 'static {
    /// The lines above the rows, the last of which is their heading, and the rows.
    fn overview(&self) -> (Vec<String>, Vec<String>);

    /// What stays the same of a row from one survey to the next.
    fn identity(&self, row: usize) -> Option<String>;

    fn details(&self, row: usize) -> Vec<String>;
}

struct Screen<P> {
    survey: P,
    list: ListState,
    /// Of the details.
    line: u16,
    column: u16,
    page: u16,
    paused: bool,
}

pub fn run<P: Page>(survey: P, mut next: impl FnMut() -> Result<P> + Send + 'static) -> Result<()> {
    let (list, line, column, page, paused) = Default::default();
    let mut screen = Screen { survey, list, line, column, page, paused };
    // In a thread, so that a process which does not answer does not hold up the keys.
    let (sender, surveys) = mpsc::sync_channel(0);
    std::thread::spawn(move || {
        std::thread::sleep(super::SAMPLE);
        while sender.send(next()).is_ok() {
            std::thread::sleep(REFRESH);
        }
    });
    let mut terminal = ratatui::try_init().context("cannot take over the terminal; try --once")?;
    let outcome = screen.show(&mut terminal, &surveys);
    ratatui::restore();
    outcome
}

impl<P: Page> Screen<P> {
    fn show(&mut self, terminal: &mut DefaultTerminal, surveys: &mpsc::Receiver<Result<P>>) -> Result<()> {
        loop {
            terminal.draw(|frame| self.draw(frame))?;
            loop {
                if event::poll(GLANCE)? {
                    match event::read()? {
                        Event::Key(key) if !self.press(key) => return Ok(()),
                        _ => break,
                    }
                } else if let Some(survey) = (!self.paused).then(|| surveys.try_recv().ok()).flatten() {
                    break self.update(survey?);
                }
            }
        }
    }

    /// The selection stays with its row while others come and go.
    fn update(&mut self, survey: P) {
        let chosen = self.list.selected().and_then(|row| self.survey.identity(row));
        self.survey = survey;
        let rows = self.list.selected().into_iter().chain(0..self.survey.overview().1.len());
        self.list.select(
            rows.into_iter().find(|&row| self.survey.identity(row) == chosen).or(self.list.selected()),
        );
    }

    /// Returns whether to go on.
    fn press(&mut self, key: KeyEvent) -> bool {
        let before = self.list.selected();
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('p') => self.paused = !self.paused,
            KeyCode::Up | KeyCode::Char('k') => self.list.select_previous(),
            KeyCode::Down | KeyCode::Char('j') => self.list.select_next(),
            KeyCode::PageUp => self.line = self.line.saturating_sub(self.page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.line = self.line.saturating_add(self.page),
            KeyCode::Left => self.column = self.column.saturating_sub(SIDE_STEP),
            KeyCode::Right => self.column = self.column.saturating_add(SIDE_STEP),
            _ => {}
        }
        if self.list.selected() != before {
            self.line = 0;
        }
        true
    }

    fn draw(&mut self, frame: &mut Frame) {
        let (mut above, rows) = self.survey.overview();
        let index = self.list.selected().unwrap_or(0).min(rows.len().saturating_sub(1));
        self.list.select(Some(index));
        let (columns, details) = (above.pop().unwrap_or_default(), self.survey.details(index));
        let height = rows.len().min((frame.area().height / 3).max(1).into()) as u16;
        // Wrapping at words leaves the end of each line unused.
        let width = usize::from(frame.area().width * 7 / 8).max(1);
        let wrapped: usize = above.iter().map(|line| line.len().div_ceil(width).max(1)).sum();
        let lengths =
            [wrapped.min((frame.area().height / 2).into()) as u16, 1, height].map(Constraint::Length);
        let parts = lengths.into_iter().chain([Constraint::Fill(1), Constraint::Length(1)]);
        let [top, heading, overview, below, footer] = Layout::vertical(parts).areas(frame.area());

        *self.list.offset_mut() = self.list.offset().min(rows.len().saturating_sub(height.into()));
        self.page = below.height.saturating_sub(1);
        let widest = details.iter().map(String::len).max().unwrap_or(0);
        let limit = |len: usize, room: u16| u16::try_from(len).unwrap_or(u16::MAX).saturating_sub(room);
        self.line = self.line.min(limit(details.len(), self.page));
        self.column = self.column.min(limit(widest, below.width));

        frame.render_widget(Paragraph::new(above.join("\n")).wrap(Wrap { trim: true }), top);
        frame.render_widget(Line::from(columns).bold(), heading);
        frame.render_stateful_widget(
            List::new(rows).highlight_style(Style::new().reversed()),
            overview,
            &mut self.list,
        );
        let details = Paragraph::new(details.into_iter().map(Line::from).collect::<Vec<_>>());
        frame.render_widget(
            details.scroll((self.line, self.column)).block(Block::new().borders(Borders::TOP)),
            below,
        );
        frame.render_widget(
            Line::from(format!("{KEYS}{}", if self.paused { "   PAUSED" } else { "" })).dim(),
            footer,
        );
    }
}
