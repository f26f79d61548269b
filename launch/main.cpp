#include "launch/program.h"

int main(int argc, char** argv) { return braid::run(argc, argv); }
