//! A gRPC client that shares no definitions with the product, so a wrong field number cannot cancel out.

use std::collections::BTreeMap;

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use tonic::transport::Channel;
use tonic::{Request, Status};

/// `path` is a slash, the service, a slash and the method.
pub async fn call(channel: Channel, path: &str, request: Request<Fields>) -> Result<Fields, Status> {
    let mut client = tonic::client::Grpc::new(channel);
    client
        .ready()
        .await
        .map_err(|error| Status::unavailable(error.to_string()))?;
    let path = path.parse().map_err(|_| Status::invalid_argument("no path"))?;
    Ok(client
        .unary(request, path, tonic_prost::ProstCodec::default())
        .await?
        .into_inner())
}

/// A protobuf message, by field number.
#[derive(Clone, Debug, Default)]
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn with(mut self, number: u32, bytes: impl AsRef<[u8]>) -> Self {
        prost::encoding::bytes::encode(number, &bytes.as_ref().to_vec(), &mut self.0);
        self
    }

    pub fn with_number(mut self, number: u32, value: i64) -> Self {
        encode_key(number, WireType::Varint, &mut self.0);
        encode_varint(value as u64, &mut self.0);
        self
    }

    pub fn with_map<'a>(self, number: u32, entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        entries.into_iter().fold(self, |fields, (key, value)| {
            fields.with(number, Self::default().with(1, key).with(2, value).0)
        })
    }

    /// Each occurrence, as its number or length and its bytes.
    fn occurrences(&self, wanted: u32) -> Vec<(u64, Self)> {
        let (mut rest, mut found) = (self.0.as_slice(), Vec::new());
        while !rest.is_empty() {
            let (number, kind) = decode_key(&mut rest).unwrap();
            let value = decode_varint(&mut rest).unwrap();
            let bytes = rest
                .split_off(
                    ..if kind == WireType::Varint {
                        0
                    } else {
                        value as usize
                    },
                )
                .unwrap();
            found.extend((number == wanted).then(|| (value, Self(bytes.into()))));
        }
        found
    }

    pub fn all(&self, number: u32) -> Vec<Self> {
        self.occurrences(number)
            .into_iter()
            .map(|(_, field)| field)
            .collect()
    }

    pub fn at(&self, path: &[u32]) -> Self {
        path.iter().fold(self.clone(), |fields, number| {
            fields.all(*number).pop().unwrap_or_default()
        })
    }

    pub fn number(&self, number: u32) -> u64 {
        self.occurrences(number).pop().map_or(0, |(value, _)| value)
    }

    pub fn text(&self, path: &[u32]) -> String {
        String::from_utf8(self.at(path).0).unwrap()
    }

    pub fn map(&self, number: u32, value: &[u32]) -> BTreeMap<String, String> {
        self.all(number)
            .iter()
            .map(|entry| (entry.text(&[1]), entry.text(value)))
            .collect()
    }
}

impl Message for Fields {
    fn encode_raw(&self, buffer: &mut impl prost::bytes::BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(
        &mut self,
        number: u32,
        kind: WireType,
        buffer: &mut impl prost::bytes::Buf,
        _: prost::encoding::DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        let value = decode_varint(buffer)?;
        encode_key(number, kind, &mut self.0);
        encode_varint(value, &mut self.0);
        self.0.extend(buffer.copy_to_bytes(if kind == WireType::Varint {
            0
        } else {
            value as usize
        }));
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
