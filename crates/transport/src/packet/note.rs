//! What the two ends of a path say to each other about streams that are not copied.

use ripstop_engine::{Lane, Position, Stream, Target};

use crate::{Closed, Header};

/// By the end that says it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Note {
    Writer(WriterNote),
    Lander(LanderNote),
}

/// From the end that has the bytes. An `id` names a piece of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WriterNote {
    /// It has a new queue pair to write through.
    Open {
        generation: u16,
        number: u32,
    },
    Ask {
        id: u16,
        at: Position,
        len: usize,
    },
    /// The piece has been written, and is the next chunk in its lane.
    Commit {
        id: u16,
    },
    /// The piece will never be committed.
    Stop {
        id: u16,
    },
}

/// From the end that has the place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LanderNote {
    Opened {
        generation: u16,
        number: u32,
    },
    /// It has no queue pair for the writer's.
    Closed {
        generation: u16,
    },
    Place {
        id: u16,
        target: Target,
    },
    /// It has no place for the piece, or no longer.
    Decline {
        id: u16,
    },
}

impl Note {
    /// The first word has the kind (8 bits), a lane (8), an id or a generation (16), and a number (32).
    pub fn encode(self) -> Header {
        use {LanderNote::*, WriterNote::*};
        let word = |kind: u64, short: u16, long: u32| kind | u64::from(short) << 16 | u64::from(long) << 32;
        match self {
            Note::Writer(Open { generation, number }) => [word(0, generation, number), 0, 0, 0],
            Note::Writer(Ask { id, at: Position { stream: Stream { lane, name: [a, b] }, left }, len }) => {
                [word(1, id, len as u32) | (lane as u64) << 8, a, b, left as u64]
            }
            Note::Writer(Commit { id }) => [word(2, id, 0), 0, 0, 0],
            Note::Writer(Stop { id }) => [word(3, id, 0), 0, 0, 0],
            Note::Lander(Opened { generation, number }) => [word(4, generation, number), 0, 0, 0],
            Note::Lander(Closed { generation }) => [word(5, generation, 0), 0, 0, 0],
            Note::Lander(Place { id, target }) => [word(6, id, target.key), target.address, 0, 0],
            Note::Lander(Decline { id }) => [word(7, id, 0), 0, 0, 0],
        }
    }

    pub fn decode([first, a, b, c]: Header) -> Result<Note, Closed> {
        let (id, number) = ((first >> 16) as u16, (first >> 32) as u32);
        let lane = Lane::try_from((first >> 8) as u8).map_err(|violation| Closed::Broken(violation.0))?;
        let at = Position { stream: Stream { lane, name: [a, b] }, left: c as usize };
        Ok(match first as u8 {
            0 => Note::Writer(WriterNote::Open { generation: id, number }),
            1 => Note::Writer(WriterNote::Ask { id, at, len: number as usize }),
            2 => Note::Writer(WriterNote::Commit { id }),
            3 => Note::Writer(WriterNote::Stop { id }),
            4 => Note::Lander(LanderNote::Opened { generation: id, number }),
            5 => Note::Lander(LanderNote::Closed { generation: id }),
            6 => Note::Lander(LanderNote::Place { id, target: Target { address: a, key: number } }),
            7 => Note::Lander(LanderNote::Decline { id }),
            _ => return Err(Closed::Broken("a note of an unknown kind")),
        })
    }
}
