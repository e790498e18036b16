library(batchtools)

registry <- makeRegistry("registry", conf.file = NA)
registry$cluster.functions <- makeClusterFunctionsSlurm("slurm-simple", scheduler.latency = 0.2, fs.latency = 0)
resources <- list(walltime = 600, memory = 600, ncpus = 1)

batchMap(function(x) if (x == 3) stop("no threes") else if (x == 4) Sys.sleep(999) else x * x, x = 1:4)
submitJobs(data.frame(job.id = 1:3, chunk = 1L), c(resources, chunks.as.arrayjobs = TRUE))
submitJobs(4, resources)
waitForJobs(1:3, sleep = 0.5)
stopifnot(nrow(findDone()) == 2)
while (nrow(findQueued(4)) > 0) Sys.sleep(0.5)
stopifnot(nrow(findRunning(4)) == 1)
killed <- killJobs(4)

squares <- paste(unlist(reduceResultsList(findDone())), collapse = ", ")
writeLines(
  sprintf('{"squares": [%s], "failed": %d, "killed": %d}', squares, findErrors()$job.id, killed$job.id[killed$killed]),
  "result.json"
)
