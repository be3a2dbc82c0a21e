//! Encodes a message as ZeroMQ parts: routing ids, delimiter, signature, four JSON parts, buffers.

use bytes::Bytes;
use serde_json::{Map, Value};

use crate::{Header, Key, MAX_HEADER_BYTES, Message, Violation, json};

const DELIMITER: &[u8] = b"<IDS|MSG>";

pub(crate) fn encode(message: Message, key: &Key) -> Vec<Bytes> {
    let header = |header: Header| {
        serde_json::to_vec(&header)
            .expect("a header is JSON")
            .into()
    };
    let raw = |json| String::from(Box::<str>::from(json)).into();
    let signed: [Bytes; 4] = [
        header(message.header),
        message.parent_header.map_or("{}".into(), header),
        raw(message.metadata),
        raw(message.content),
    ];
    let mut parts = vec![DELIMITER.into(), key.sign(&signed).into()];
    parts.extend(signed);
    parts.extend(message.buffers);
    parts
}

pub(crate) fn decode(parts: &[Bytes], key: &Key) -> Result<Message, Violation> {
    let routing = parts.iter().take_while(|part| **part != DELIMITER).count();
    let [_delimiter, signature, body @ ..] = &parts[routing..] else {
        return Err(Violation::MissingParts);
    };
    let (signed, buffers) = body.split_first_chunk().ok_or(Violation::MissingParts)?;
    let [header, parent_header, metadata, content] = signed;
    if !key.verify_signature(signed, signature) {
        return Err(Violation::BadSignature);
    }
    Ok(Message {
        header: decode_header(header)?.unwrap_or_default(),
        parent_header: decode_header(parent_header)?,
        metadata: json::validate(metadata)?,
        content: json::validate(content)?,
        buffers: buffers.to_vec(),
    })
}

fn decode_header(bytes: &[u8]) -> Result<Option<Header>, Violation> {
    if bytes.len() > MAX_HEADER_BYTES {
        return Err(Violation::HeaderTooLarge);
    }
    let fields: Option<Map<String, Value>> = serde_json::from_str(json::validate(bytes)?.get())?;
    Ok(fields.filter(|fields| !fields.is_empty()).map(Header::from))
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn headers_are_lenient_and_keep_unknown_fields() {
        let header = decode_header(br#"{"msg_id":"1","date":null,"subshell_id":"s"}"#);
        let header = header.unwrap().unwrap();
        assert_eq!(
            (&*header.msg_id, &*header.date, &*header.session),
            ("1", "", "")
        );
        assert_eq!(serde_json::to_value(header).unwrap()["subshell_id"], "s");
        assert_eq!(decode_header(b"{}"), Ok(None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_a_round_trip(text: String, buffers in vec(any::<Vec<u8>>(), 0..3)) {
            let key = Key::random();
            let parent = Message::new("request", &text, &()).header;
            let mut sent = Message::new(&text, "session", &text).with_parent(&parent);
            sent.buffers = buffers.into_iter().map(Bytes::from).collect();
            let received = decode(&encode(sent.clone(), &key), &key)?;
            prop_assert_eq!(received.parse::<String>()?, text);
            prop_assert_eq!(received.header, sent.header);
            prop_assert_eq!(received.parent_header, Some(parent));
            prop_assert_eq!(received.buffers, sent.buffers);
        }

        #[test]
        fn any_altered_byte_is_rejected(part in 2..6_usize, offset: prop::sample::Index, flip in 1_u8..) {
            let key = Key::random();
            let mut parts = encode(Message::new("status", "session", &"idle"), &key);
            let mut altered = parts[part].to_vec();
            *offset.get_mut(&mut altered) ^= flip;
            parts[part] = altered.into();
            prop_assert_eq!(decode(&parts, &key).err(), Some(Violation::BadSignature));
        }

        #[test]
        fn signed_random_bytes_are_rejected(random_bytes in vec(vec(any::<u8>(), 8..40), 0..6)) {
            let key = Key::random();
            let random_bytes: Vec<Bytes> = random_bytes.into_iter().map(Bytes::from).collect();
            let signature = key.sign(&random_bytes[..random_bytes.len().min(4)]);
            let parts = [vec![DELIMITER.into(), signature.into()], random_bytes].concat();
            let error = decode(&parts, &key).unwrap_err();
            prop_assert!(matches!(error, Violation::MissingParts | Violation::MalformedJson(_)));
        }
    }
}
