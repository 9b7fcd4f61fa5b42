/** Where a borrow was made. V8 formats the stack, through source maps, only when it is read. */
export interface Site {
  readonly stack?: string
}

/** Records the `depth` frames that called `entryPoint`. */
export const captureSite = (entryPoint: (...args: Array<never>) => unknown, depth = 1): Site => {
  const site = {}
  const limit = Error.stackTraceLimit
  Error.stackTraceLimit = depth
  Error.captureStackTrace(site, entryPoint)
  Error.stackTraceLimit = limit
  return site
}

const location = /^\s*at (?:async )?(?:.*? \()?(?:file:\/\/)?(.+:\d+:\d+)\)?$/

/** `file:line:column` of the first frame in the user's own code. */
export const describeSite = (site: Site | undefined): string => {
  if (!site) return "an unrecorded line (captureSites is off)"
  const frames = (site.stack ?? "").split("\n").flatMap((line) => location.exec(line)?.[1] ?? [])
  return frames.find((frame) => !/node_modules|^node:/.test(frame)) ?? frames[0] ?? "an unknown line"
}
