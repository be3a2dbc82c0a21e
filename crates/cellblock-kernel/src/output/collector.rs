//! Accumulates one cell's output in bounded memory.

use super::stream::StreamText;
use super::{CellError, Display, Event, Item, MAX_DISPLAY_BYTES, Output, Outputs, StreamName};
use cellblock_model::ansi::AnsiStripper;
use cellblock_model::notice::{Notice, NoticeCode};

/// The limits on the displays of one result. Beyond either, those in the middle are omitted.
pub const MAX_DISPLAYS: usize = 1000;
pub const MAX_DISPLAYS_BYTES: usize = 2 * MAX_DISPLAY_BYTES;

#[derive(Clone, Debug)]
pub struct Collector {
    max_stream_bytes: usize,
    strippers: [AnsiStripper; 2],
    visible: VisibleOutput,
    /// The latest error. Neither truncation nor `clear_output` removes it.
    error: Option<PositionedItem>,
    is_clear_pending: bool,
    /// The index of the latest output. Consecutive writes to one stream share an index.
    position: u64,
    latest_stream: Option<StreamName>,
    next_output: u64,
}

/// All that `clear_output` erases.
#[derive(Clone, Debug)]
struct VisibleOutput {
    streams: [StreamText; 2],
    /// Displays, and errors before the latest.
    objects: Vec<PositionedItem>,
    objects_bytes: usize,
    omitted_object_count: usize,
}

#[derive(Clone, Debug)]
struct PositionedItem {
    position: u64,
    item: Item,
    bytes: usize,
    omitted_bytes: usize,
}

impl PositionedItem {
    fn new(position: u64, item: Item, omitted_bytes: usize) -> Self {
        Self {
            position,
            bytes: item.bytes(),
            item,
            omitted_bytes,
        }
    }
}

impl Collector {
    /// `max_stream_bytes` limits stdout, stderr and each display's `text/plain`.
    pub fn new(max_stream_bytes: usize) -> Self {
        Self {
            max_stream_bytes,
            strippers: Default::default(),
            visible: VisibleOutput::new(max_stream_bytes),
            error: None,
            is_clear_pending: false,
            position: 0,
            latest_stream: None,
            next_output: 0,
        }
    }

    /// Returns the live event, or `None` if the output is empty or invalid.
    pub fn push(&mut self, output: Output) -> Option<Event> {
        match output {
            Output::Stream { name, text } => self.push_text(name, text),
            Output::Display(display) => Some(self.push_display(display)),
            Output::Update(display) => self.apply_update(display),
            Output::Clear { wait } => {
                self.is_clear_pending = true;
                if !wait {
                    self.apply_pending_clear();
                }
                Some(Event::Clear { wait })
            }
            Output::Error(error) => {
                if let Some(earlier) = self.error.take() {
                    self.visible.add(earlier);
                }
                self.apply_pending_clear();
                self.set_error(error);
                self.error().cloned().map(Event::Error)
            }
        }
    }

    /// The latest error.
    pub fn error(&self) -> Option<&CellError> {
        self.error.as_ref()?.item.as_error()
    }

    /// Replaces the latest error, or adds one: for a failure that the server detected.
    pub fn set_error(&mut self, mut error: CellError) {
        let omitted_bytes = error.normalize();
        self.error = Some(PositionedItem::new(
            self.next_position(None),
            Item::Error(error),
            omitted_bytes,
        ));
    }

    /// The output so far.
    pub fn snapshot(&self) -> Outputs {
        self.clone().finish()
    }

    pub fn finish(self) -> Outputs {
        let mut items = Vec::new();
        let mut notices = Vec::new();
        let mut add_notice = |code: NoticeCode, amount: usize, description: &str| {
            if amount > 0 {
                notices.push(Notice::new(
                    code,
                    format!("Left out {amount} {description}."),
                ));
            }
        };

        for (name, stream) in StreamName::ALL.into_iter().zip(self.visible.streams) {
            let (runs, omitted_bytes) = stream.finish();
            items.extend(
                runs.into_iter()
                    .map(|(position, text)| (position, Item::Stream { name, text })),
            );
            let code = match name {
                StreamName::Stdout => NoticeCode::StdoutTruncated,
                StreamName::Stderr => NoticeCode::StderrTruncated,
            };
            let (name, limit) = (name.as_str(), self.max_stream_bytes);
            add_notice(
                code,
                omitted_bytes,
                &format!("bytes from the middle of {name}, whose limit is {limit} bytes"),
            );
        }

        let (mut omitted_display_bytes, mut omitted_error_bytes) = (0, 0);
        for object in self.visible.objects.into_iter().chain(self.error) {
            match object.item {
                Item::Error(_) => omitted_error_bytes += object.omitted_bytes,
                _ => omitted_display_bytes += object.omitted_bytes,
            }
            items.push((object.position, object.item));
        }
        let limits = format!(
            "a result holds {MAX_DISPLAYS} displays and {} MiB",
            MAX_DISPLAYS_BYTES >> 20
        );
        add_notice(
            NoticeCode::DisplaysTruncated,
            self.visible.omitted_object_count,
            &format!("displays from the middle: {limits}"),
        );
        let limits = format!(
            "one holds {} MiB, and {} bytes of plain text",
            MAX_DISPLAY_BYTES >> 20,
            self.max_stream_bytes
        );
        add_notice(
            NoticeCode::DisplayTruncated,
            omitted_display_bytes,
            &format!("bytes of oversize displays: {limits}"),
        );
        add_notice(
            NoticeCode::ErrorTruncated,
            omitted_error_bytes,
            "bytes from the middle of the error's message and traceback",
        );

        items.sort_by_key(|(position, _)| *position);
        Outputs::new(items.into_iter().map(|(_, item)| item), notices)
    }

    fn push_text(&mut self, name: StreamName, text: String) -> Option<Event> {
        let text = self.strippers[name as usize].strip(text);
        if text.is_empty() {
            return None;
        }
        self.apply_pending_clear();
        let position = self.next_position(Some(name));
        self.visible.streams[name as usize].push(position, &text);
        Some(match name {
            StreamName::Stdout => Event::Stdout { text },
            StreamName::Stderr => Event::Stderr { text },
        })
    }

    fn push_display(&mut self, mut display: Display) -> Event {
        self.apply_pending_clear();
        let omitted_bytes = display.normalize(self.max_stream_bytes);
        let (position, output) = (self.next_position(None), self.next_output);
        self.next_output += 1;
        let item = Item::Display {
            output,
            display: display.clone(),
        };
        self.visible
            .add(PositionedItem::new(position, item, omitted_bytes));
        Event::Display {
            output,
            data: display.data,
            metadata: display.metadata,
            display_id: display.display_id,
            is_main_result: display.execution_count.is_some(),
        }
    }

    fn apply_update(&mut self, mut update: Display) -> Option<Event> {
        let display_id = update.display_id.clone()?;
        let omitted_bytes = update.normalize(self.max_stream_bytes);
        for object in &mut self.visible.objects {
            if let Item::Display { display, .. } = &mut object.item
                && display.display_id == update.display_id
            {
                (display.data, display.metadata) = (update.data.clone(), update.metadata.clone());
                self.visible.objects_bytes -= object.bytes;
                (object.bytes, object.omitted_bytes) = (object.item.bytes(), omitted_bytes);
                self.visible.objects_bytes += object.bytes;
            }
        }
        self.visible.enforce_limits();
        Some(Event::Update {
            data: update.data,
            metadata: update.metadata,
            display_id,
        })
    }

    fn apply_pending_clear(&mut self) {
        if std::mem::take(&mut self.is_clear_pending) {
            self.visible = VisibleOutput::new(self.max_stream_bytes);
        }
    }

    /// The position for the next output, which is text on `stream` or, with `None`, an object.
    fn next_position(&mut self, stream: Option<StreamName>) -> u64 {
        if stream.is_none() || stream != self.latest_stream {
            self.position += 1;
        }
        self.latest_stream = stream;
        self.position
    }
}

impl VisibleOutput {
    fn new(max_stream_bytes: usize) -> Self {
        Self {
            streams: StreamName::ALL.map(|_| StreamText::new(max_stream_bytes)),
            objects: Vec::new(),
            objects_bytes: 0,
            omitted_object_count: 0,
        }
    }

    fn add(&mut self, object: PositionedItem) {
        self.objects_bytes += object.bytes;
        self.objects.push(object);
        self.enforce_limits();
    }

    /// The earliest objects may fill half of each limit. The oldest one after those is removed first.
    fn enforce_limits(&mut self) {
        while self.objects.len() > MAX_DISPLAYS || self.objects_bytes > MAX_DISPLAYS_BYTES {
            let mut bytes = 0;
            let head = self
                .objects
                .iter()
                .take(MAX_DISPLAYS / 2)
                .take_while(|object| {
                    bytes += object.bytes;
                    bytes <= MAX_DISPLAYS_BYTES / 2
                });
            self.objects_bytes -= self.objects.remove(head.count()).bytes;
            self.omitted_object_count += 1;
        }
    }
}
