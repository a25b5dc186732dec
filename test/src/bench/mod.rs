//! `make bench`: the same work for capkv, for a bare client and, if given, for the Go programs.

mod bare;
mod fleet;
mod machines;
mod node_failure;
mod production;
mod report;
mod scale;
mod services;
mod stage;
mod status;
mod volumes;

use std::path::PathBuf;

use anyhow::Result;

use crate::plane::upstream;
use report::Table;

#[derive(clap::Args)]
pub struct Options {
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "machines,services,scale,thousands,fleet,neighbours,node-failure,volumes,production,status"
    )]
    only: Vec<Part>,
    /// The binary of cluster-api-provider-kubevirt
    #[arg(long)]
    go_provider: Option<PathBuf>,
    /// The binary of cloud-provider-kubevirt
    #[arg(long)]
    go_ccm: Option<PathBuf>,
    /// The binary of kubevirt/csi-driver
    #[arg(long)]
    go_csi: Option<PathBuf>,
    /// For thousands of machines, leave out capkv and the bare client
    #[arg(long, requires = "go_provider")]
    go_only: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    Machines,
    Services,
    Scale,
    Thousands,
    Fleet,
    Neighbours,
    NodeFailure,
    Volumes,
    Production,
    Status,
}

#[derive(Clone)]
enum Contender {
    Capkv,
    /// Makes capkv's writes, Events aside, and reads nothing but its watches.
    Bare,
    Go {
        program: PathBuf,
        tuning: Tuning,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Tuning {
    None,
    Tuned,
    /// The provider cannot be told to poll faster, but it can look at everything each second.
    Resyncing,
}

impl Contender {
    fn all(go: Option<&PathBuf>, tunings: &[Tuning]) -> Vec<Self> {
        let go = go.into_iter().flat_map(|program| {
            tunings.iter().map(|&tuning| Self::Go {
                program: program.clone(),
                tuning,
            })
        });
        [Self::Capkv, Self::Bare].into_iter().chain(go).collect()
    }

    fn title(&self) -> &'static str {
        match self {
            Self::Capkv => "capkv",
            Self::Bare => "Bare client",
            Self::Go {
                tuning: Tuning::None, ..
            } => "Go as shipped",
            Self::Go {
                tuning: Tuning::Tuned,
                ..
            } => "Go tuned",
            Self::Go {
                tuning: Tuning::Resyncing,
                ..
            } => "Go resyncing",
        }
    }

    /// How many single changes to time. Each takes the Go programs a poll.
    fn samples(&self) -> usize {
        if matches!(self, Self::Go { .. }) { 3 } else { 15 }
    }
}

pub async fn run(options: Options) -> Result<()> {
    let schemas = if upstream().is_some() { "real" } else { "minimal" };
    let build = if cfg!(debug_assertions) {
        "DEBUG"
    } else {
        "release"
    };
    println!(
        "{} cores, {schemas} schemas, {build} builds",
        std::thread::available_parallelism()?
    );
    for part in options.only {
        let mut table = Table::default();
        match part {
            Part::Machines => {
                for contender in Contender::all(
                    options.go_provider.as_ref(),
                    &[Tuning::None, Tuning::Tuned, Tuning::Resyncing],
                ) {
                    machines::compare(&contender, &mut table.column(contender.title())).await?;
                }
            }
            Part::Services => {
                for contender in Contender::all(options.go_ccm.as_ref(), &[Tuning::None, Tuning::Tuned]) {
                    services::compare(&contender, &mut table.column(contender.title())).await?;
                }
            }
            Part::Scale => scale::measure(&mut table.column(Contender::Capkv.title())).await?,
            Part::Thousands => {
                let mut contenders = Contender::all(options.go_provider.as_ref(), &[Tuning::Tuned]);
                contenders.retain(|contender| !options.go_only || matches!(contender, Contender::Go { .. }));
                for contender in contenders {
                    let column = &mut table.column(contender.title());
                    match machines::thousands(&contender, column).await {
                        Err(error) if matches!(contender, Contender::Go { .. }) => {
                            println!("It did not finish: {error:#}")
                        }
                        outcome => outcome?,
                    }
                }
            }
            Part::Fleet => fleet::many_tenants(&mut table.column(Contender::Capkv.title())).await?,
            Part::Neighbours => fleet::bad_neighbours(&mut table.column(Contender::Capkv.title())).await?,
            Part::NodeFailure => node_failure::compare(&mut table).await?,
            Part::Production => production::measure(&mut table.column(Contender::Capkv.title())).await?,
            Part::Status => status::measure(&mut table.column(Contender::Capkv.title())).await?,
            Part::Volumes => volumes::compare(options.go_csi.as_deref(), &mut table).await?,
        }
        println!("\n{table}");
    }
    Ok(())
}
