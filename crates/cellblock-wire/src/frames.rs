//! Parses a ZMTP 3 byte stream (<https://rfc.zeromq.org/spec/23/>) and validates each frame header.
//!
//! The zeromq crate allocates whatever length a header declares, and accepts any number of parts.
//! It receives only bytes that this module has validated.

use crate::{Limits, Violation};

const GREETING_BYTES: u64 = 64;
/// A real `READY` command holds a socket type and an identity of at most 255 bytes.
const MAX_READY_BYTES: u64 = 1024;

const MORE: u8 = 0b001;
pub(crate) const LONG: u8 = 0b010;
const COMMAND: u8 = 0b100;

#[derive(Clone, Copy, PartialEq)]
enum ParserState {
    Greeting {
        remaining: u64,
    },
    Flags,
    Length {
        flags: u8,
        remaining: u8,
        length: u64,
    },
    Body {
        flags: u8,
        remaining: u64,
    },
}

/// A violation, and the number of valid bytes that precede it in the chunk.
#[derive(Debug)]
pub(crate) struct FrameError {
    pub(crate) accepted_bytes: usize,
    pub(crate) violation: Violation,
}

pub(crate) struct FrameChecker {
    limits: Limits,
    state: ParserState,
    is_ready: bool,
    /// The bytes and parts that the incomplete message has declared so far.
    bytes: u64,
    parts: usize,
    message_count: u64,
    longest_frame: u64,
}

impl FrameChecker {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            limits,
            state: ParserState::Greeting {
                remaining: GREETING_BYTES,
            },
            is_ready: false,
            bytes: 0,
            parts: 0,
            message_count: 0,
            longest_frame: 0,
        }
    }

    /// Whether the greeting and the `READY` command have been validated.
    pub(crate) fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// The number of complete messages validated.
    pub(crate) fn message_count(&self) -> u64 {
        self.message_count
    }

    /// Returns the length of the longest frame since the last `Some` result, or `None` within a
    /// message.
    pub(crate) fn take_longest_frame(&mut self) -> Option<u64> {
        (self.state == ParserState::Flags && self.parts == 0)
            .then(|| std::mem::take(&mut self.longest_frame))
    }

    /// `accepted_bytes` in the error never includes the last byte of an invalid header.
    pub(crate) fn check(&mut self, chunk: &[u8]) -> Result<(), FrameError> {
        let mut accepted_bytes = 0;
        while accepted_bytes < chunk.len() {
            accepted_bytes += self
                .advance(&chunk[accepted_bytes..])
                .map_err(|violation| FrameError {
                    accepted_bytes,
                    violation,
                })?;
        }
        Ok(())
    }

    /// Consumes one byte of a header, or as much of a body as `input` holds.
    fn advance(&mut self, input: &[u8]) -> Result<usize, Violation> {
        let available = input.len() as u64;
        let (consumed, next) = match self.state {
            ParserState::Greeting {
                remaining: GREETING_BYTES,
            } if input[0] != 0xFF => {
                return Err(Violation::Handshake);
            }
            ParserState::Greeting { remaining } if remaining <= available => {
                (remaining, ParserState::Flags)
            }
            ParserState::Greeting { remaining } => (
                available,
                ParserState::Greeting {
                    remaining: remaining - available,
                },
            ),
            ParserState::Flags => (1, self.begin_frame(input[0])?),
            ParserState::Length {
                flags,
                remaining,
                length,
            } => {
                let (remaining, length) = (remaining - 1, length << 8 | u64::from(input[0]));
                match remaining {
                    0 => (1, self.begin_body(flags, length)?),
                    _ => (
                        1,
                        ParserState::Length {
                            flags,
                            remaining,
                            length,
                        },
                    ),
                }
            }
            ParserState::Body { flags, remaining } if remaining <= available => {
                (remaining, self.end_frame(flags))
            }
            ParserState::Body { flags, remaining } => (
                available,
                ParserState::Body {
                    flags,
                    remaining: remaining - available,
                },
            ),
        };
        self.state = next;
        Ok(consumed as usize)
    }

    fn begin_frame(&mut self, flags: u8) -> Result<ParserState, Violation> {
        match (self.is_ready, flags & !LONG) {
            (false, COMMAND) => {}
            (false, _) => return Err(Violation::Handshake),
            (true, 0 | MORE) => self.parts += 1,
            (true, _) => return Err(Violation::FrameFlags(flags)),
        }
        let limit = self.limits.message_parts;
        if self.parts > limit {
            return Err(Violation::TooManyParts { limit });
        }
        let remaining = if flags & LONG == 0 { 1 } else { 8 };
        Ok(ParserState::Length {
            flags,
            remaining,
            length: 0,
        })
    }

    fn begin_body(&mut self, flags: u8, length: u64) -> Result<ParserState, Violation> {
        let limit = self.limits.message_bytes;
        self.bytes = self.bytes.saturating_add(length);
        self.longest_frame = self.longest_frame.max(length);
        if !self.is_ready && length > MAX_READY_BYTES {
            Err(Violation::Handshake)
        } else if self.is_ready && self.bytes > limit as u64 {
            Err(Violation::MessageTooLarge { limit })
        } else if length == 0 {
            Ok(self.end_frame(flags))
        } else {
            Ok(ParserState::Body {
                flags,
                remaining: length,
            })
        }
    }

    fn end_frame(&mut self, flags: u8) -> ParserState {
        if flags & MORE == 0 {
            self.message_count += u64::from(self.is_ready);
            self.is_ready = true;
            (self.bytes, self.parts) = (0, 0);
        }
        ParserState::Flags
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LIMITS: Limits = Limits {
        message_bytes: 600,
        message_parts: 5,
    };

    fn build_handshake() -> Vec<u8> {
        [&[0xFF; 64][..], &[COMMAND, 6], b"\x05READY"].concat()
    }

    /// Returns the message count, the number of accepted bytes and the violation, if any.
    fn check_stream(stream: &[u8], chunk_size: usize) -> (u64, usize, Option<Violation>) {
        let mut checker = FrameChecker::new(LIMITS);
        for (index, chunk) in stream.chunks(chunk_size).enumerate() {
            if let Err(error) = checker.check(chunk) {
                let accepted_bytes = index * chunk_size + error.accepted_bytes;
                return (
                    checker.message_count(),
                    accepted_bytes,
                    Some(error.violation),
                );
            }
        }
        (checker.message_count(), stream.len(), None)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn accepts_exactly_the_messages_within_the_limits(
            messages in vec(vec(prop_oneof![Just(0), 0..400_usize], 1..7), 0..6),
            chunk_size in 1..500_usize,
        ) {
            let mut stream = build_handshake();
            for lengths in &messages {
                for (index, &length) in lengths.iter().enumerate() {
                    let more = u8::from(index + 1 < lengths.len());
                    match u8::try_from(length) {
                        Ok(short) => stream.extend([more, short]),
                        Err(_) => {
                            stream.push(more | LONG);
                            stream.extend((length as u64).to_be_bytes());
                        }
                    }
                    stream.resize(stream.len() + length, 0xFF);
                }
            }
            let fits = |lengths: &&Vec<usize>| {
                lengths.len() <= LIMITS.message_parts && lengths.iter().sum::<usize>() <= LIMITS.message_bytes
            };
            let valid_count = messages.iter().take_while(fits).count();
            let (message_count, _, violation) = check_stream(&stream, chunk_size);
            prop_assert_eq!((message_count, violation.is_none()), (valid_count as u64, valid_count == messages.len()));
        }

        #[test]
        fn result_for_random_bytes_does_not_depend_on_chunk_size(
            random_bytes in vec(prop_oneof![9 => 0..4_u8, 1 => any::<u8>()], 0..200),
            chunk_size in 1..70_usize,
        ) {
            let stream = [build_handshake(), random_bytes].concat();
            prop_assert_eq!(check_stream(&stream, chunk_size), check_stream(&stream, stream.len()));
        }
    }
}
