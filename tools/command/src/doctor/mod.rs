//! `curail doctor`: what the driver and each GPU can do, and what follows from that.

mod facts;
mod measure;

use facts::Machine;

#[derive(clap::Args)]
pub struct DoctorOptions {
    /// Also measure link rates and overlap, which creates a context and takes a few seconds
    #[arg(long)]
    measure: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &DoctorOptions) -> Result<(), String> {
    let mut machine = Machine::survey().inspect_err(|error| {
        if options.json {
            let _ = crate::print(&serde_json::json!({ "error": error.to_string() }), true);
        }
    });
    let machine = machine.as_mut().map_err(|error| error.to_string())?;
    if options.measure {
        // A GPU that is full or busy elsewhere must not hide the facts, nor the other GPUs.
        for gpu in &mut machine.devices {
            match measure::measure(gpu.ordinal, machine.driver.simulated) {
                Ok(measured) => gpu.measured = measured,
                Err(error) => gpu.error = Some(error.to_string()),
            }
        }
    }
    crate::print(machine, options.json)?;
    machine.devices.iter().find_map(|gpu| gpu.error.clone()).map_or(Ok(()), Err)
}
