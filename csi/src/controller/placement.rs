//! In which infra cluster and zone a new volume is made. No I/O.

use tonic::Status;

use crate::protocol::{Places, Topology};
use crate::volume::{self, topology};

#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    pub domain: String,
    /// `None` if every zone of that infra cluster can reach the volume.
    pub zone: Option<String>,
}

impl Place {
    /// The first of the `places` that can reach the `source`, or with none the source's own.
    pub fn choose(
        places: Option<&Places>,
        source: Option<&Self>,
        is_for_any_zone: bool,
    ) -> Result<Self, Status> {
        let stated = places
            .into_iter()
            .flat_map(|places| places.preferred.iter().chain(&places.allowed));
        let candidates: Vec<_> = stated.map(Self::of).collect();
        let reaches_source = |place: &&Self| {
            source.is_none_or(|source| {
                source.domain == place.domain && (source.zone.is_none() || source.zone == place.zone)
            })
        };
        let mut chosen = match candidates.iter().find(reaches_source) {
            Some(place) => place.clone(),
            None if candidates.is_empty() => {
                source.cloned().unwrap_or_else(|| Self::of(&Topology::default()))
            }
            // With this code the provisioner has the scheduler choose another Node.
            None => {
                return Err(Status::resource_exhausted(
                    "The source is in another zone or infra cluster than this Node",
                ));
            }
        };
        chosen.zone.take_if(|_| is_for_any_zone);
        Ok(chosen)
    }

    fn of(Topology { segments }: &Topology) -> Self {
        Self {
            domain: volume::value(segments, topology::DOMAIN)
                .unwrap_or(topology::HOME)
                .into(),
            zone: volume::value(segments, topology::ZONE).map(Into::into),
        }
    }

    pub fn topology(self) -> Topology {
        let zone = self.zone.map(|zone| (topology::ZONE.into(), zone));
        Topology {
            segments: [(topology::DOMAIN.into(), self.domain)]
                .into_iter()
                .chain(zone)
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Such as `annex:a`.
    fn place(text: &str) -> Place {
        let (domain, zone) = text
            .split_once(':')
            .map_or((text, None), |(domain, zone)| (domain, Some(zone.into())));
        Place {
            domain: domain.into(),
            zone,
        }
    }

    #[test]
    fn a_volume_is_made_where_its_node_and_its_source_are() {
        for (preferred, allowed, source, any_zone, expected) in [
            ("", "", None, false, Some("default")),
            ("", "", Some("annex:a"), false, Some("annex:a")),
            ("annex:b", "default:a annex:b", None, false, Some("annex:b")),
            ("annex:b", "", None, true, Some("annex")),
            (
                "default:b",
                "default:a default:b",
                Some("default:a"),
                false,
                Some("default:a"),
            ),
            ("default:b", "", Some("default"), false, Some("default:b")),
            ("default:b", "default:b", Some("default:a"), false, None),
            ("annex:a", "", Some("default:a"), true, None),
        ] {
            let [preferred, allowed] = [preferred, allowed].map(|all| {
                all.split_whitespace()
                    .map(|text| place(text).topology())
                    .collect()
            });
            let chosen = Place::choose(
                Some(&Places { allowed, preferred }),
                source.map(place).as_ref(),
                any_zone,
            );
            assert_eq!(chosen.ok(), expected.map(place), "{source:?}");
        }
    }
}
