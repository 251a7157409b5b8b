//! Compiles the protobuf definitions, with no `protoc`, and lays the program out.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    // Code is most of the driver's resident memory, and the kernel maps it in 64 KiB at a time.
    // Sorting keeps each library's together, so that what a role never runs stays out.
    println!("cargo::rustc-link-arg-bins=-Wl,--sort-section=name");
    let descriptors = protox::compile(["csi.proto", "peer.proto", "admin.proto"], ["proto"])?;

    // A message that carries secrets gets no `Debug`, so it cannot be logged by accident.
    let mut with_secrets = Vec::new();
    for file in &descriptors.file {
        for message in &file.message_type {
            if message.field.iter().any(|field| field.name() == "secrets") {
                with_secrets.push(format!(".{}.{}", file.package(), message.name()));
            }
        }
    }

    tonic_prost_build::configure()
        .generate_default_stubs(true)
        .build_transport(false)
        .skip_debug(with_secrets)
        .bytes(".bowline")
        .compile_fds(descriptors)?;
    Ok(())
}
