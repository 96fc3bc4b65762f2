fn main() -> std::process::ExitCode {
    quotapool::main()
}
