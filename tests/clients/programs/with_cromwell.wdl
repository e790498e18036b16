version 1.0

workflow both {
  call modest
  call greedy
}

task modest {
  command <<< echo $SLURM_CPUS_PER_TASK >>>
  runtime { cpus: 2 }
  output { Int cpus = read_int(stdout()) }
}

task greedy {
  command <<< python -c 'import time; held = b"x" * (300 << 20); time.sleep(60)' >>>
}
