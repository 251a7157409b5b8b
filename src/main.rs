fn main() -> std::process::ExitCode {
    bowline_csi::cli::main()
}
