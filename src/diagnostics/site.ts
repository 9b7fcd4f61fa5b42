/**
 * Where a borrow was made: the `depth` frames that called the function in which this is constructed. V8 formats the
 * stack, through source maps, only when it is read.
 */
export class Site extends Error {
  constructor(depth: number) {
    const limit = Error.stackTraceLimit
    Error.stackTraceLimit = depth + 1
    super()
    Error.stackTraceLimit = limit
  }
}

/** How many frames a pool wants just now. With 0 it wants no site. */
export interface SiteDepth {
  readonly siteDepth: number
}

/** Wraps `f` so that it is told the site of each call. It uses a plain `Error`, which saves 0.5 µs over `Site`. */
export const withSite =
  <A, B, C>(pool: SiteDepth, f: (site: Site | undefined, a: A, b?: B) => C) =>
  (a: A, b?: B): C => {
    const depth = pool.siteDepth
    if (depth === 0) return f(undefined, a, b)
    const limit = Error.stackTraceLimit
    Error.stackTraceLimit = depth + 1
    const site = new Error()
    Error.stackTraceLimit = limit
    return f(site, a, b)
  }

const location = /^\s*at (?:async )?(?:.*? \()?(?:file:\/\/)?(.+:\d+:\d+)\)?$/

/** Any program can replace the way in which stacks are formatted, with one that throws or gives no text. */
const stackOf = (site: Site): string => {
  try {
    return String(site.stack)
  } catch {
    return ""
  }
}

/** Sites that are captured once and reused for every run of a statement. Their second frame would be misleading. */
export const sharedSites = new WeakSet<Site>()

const isUsers = (frame: string | undefined): boolean => frame !== undefined && !/node_modules|^node:/.test(frame)

const framesOf = (site: Site): Array<string> =>
  stackOf(site)
    .split("\n")
    .flatMap((line) => location.exec(line)?.[1] ?? [])
    .slice(1)

/** `file:line:column` of the first frame in the user's own code. Where the stack has none, `statement` says more. */
export const describeSite = (site: Site | undefined, statement?: string): string => {
  if (!site && !statement) return "an unrecorded line (captureSites is off)"
  const frames = site ? framesOf(site) : []
  return (
    frames.find(isUsers) ??
    (statement ? `the statement ${JSON.stringify(statement)}` : (frames[0] ?? "an unknown line"))
  )
}

/** The frame after that one, if the user's own code has called it. */
export const describeCaller = (site: Site | undefined): string | undefined => {
  const frames = site && !sharedSites.has(site) ? framesOf(site) : []
  const caller = frames[frames.findIndex(isUsers) + 1]
  return isUsers(caller) ? caller : undefined
}
