// The sanitizers' settings. They are compiled into each program, so that they reach ranks on other nodes.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the runtimes ask for these names.
extern "C" {

// At 2, the report of a wild pointer cannot be replaced by Braid's message for a crash.
const char* __asan_default_options() {
  return "handle_segv=2:handle_sigbus=2:handle_sigfpe=2:allow_addr2line=1:malloc_context_size=12:"
         "quarantine_size_mb=64";
}

const char* __lsan_default_options() { return "print_suppressions=0"; }

// Open MPI keeps some memory past MPI_Finalize. One of its plug-ins is unloaded by then, and so has no name.
const char* __lsan_default_suppressions() {
  return "leak:libmpi.so\nleak:libopen-pal.so\nleak:libpmix.so\nleak:vasprintf\n";
}

const char* __ubsan_default_options() { return "halt_on_error=1:print_stacktrace=1"; }

// LibTorch, UCX and MPI are not built with the sanitizer, which so cannot see how their threads take turns.
// The preset repeats the last option, as Archer looks for it in the environment and otherwise warns.
const char* __tsan_default_options() {
  return "halt_on_error=1:second_deadlock_stack=1:allow_addr2line=1:ignore_noninstrumented_modules=1";
}

// As the process exits, the AWS SDK starts a thread to end its event loop, and never joins it. This exempts
// only leaks of its threads, and no race.
const char* __tsan_default_suppressions() { return "thread:aws_thread_launch\n"; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
