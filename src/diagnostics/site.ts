/** Where a borrow was made. V8 formats an error's stack, through source maps, only when it is read. */
export type Site = Error | Unrecorded

/** Stands for the line of a call that a busy pool did not record. */
export class Unrecorded {
  /** A recorded call that had the same statement or callback. It may have come from another line. */
  sample: Error | undefined = undefined

  constructor(readonly shares?: "statement" | "callback") {}
}

/** The `depth` frames that led to the function which calls this. */
export const captureSite = (depth: number): Site => {
  const limit = Error.stackTraceLimit
  Error.stackTraceLimit = depth + 2
  const site = new Error()
  Error.stackTraceLimit = limit
  return site
}

const location = /^\s*at (?:async )?(?:.*? \()?(?:file:\/\/)?(.+:\d+:\d+)\)?$/

/** Any program can replace the way in which stacks are formatted, with one that throws or gives no text. */
const stackOf = (site: Error): string => {
  try {
    return String(site.stack)
  } catch {
    return ""
  }
}

/** Sites that are captured once and reused for every run of a statement. Their second frame would be misleading. */
export const sharedSites = new WeakSet<Site>()

const isUsers = (frame: string | undefined): boolean => frame !== undefined && !/node_modules|^node:/.test(frame)

const fileOf = (frame: string): string => frame.replace(/:\d+:\d+$/, "")

/** The first two frames are the pool's, and so is any other in their files, unless a bundler has put the user's code there too. */
const framesOf = (site: Error): Array<string> => {
  const all = stackOf(site)
    .split("\n")
    .flatMap((line) => location.exec(line)?.[1] ?? [])
  const [ours, later] = [all.slice(0, 2).map(fileOf), all.slice(2)]
  const others = later.filter((frame) => !ours.includes(fileOf(frame)))
  return others.some(isUsers) ? others : later
}

const UNRECORDED = "an unrecorded line"

/** Whether a site, as `describeSite` gives it, leaves its line open. */
export const isUnrecorded = (described: string): boolean => described.startsWith(UNRECORDED)

const describeUnrecorded = ({ sample, shares }: Unrecorded, statement: string | undefined): string => {
  const seenAt = sample && framesOf(sample).find(isUsers)
  if (seenAt) return `${UNRECORDED} (the same ${shares} was seen at ${seenAt})`
  return statement ? `${UNRECORDED} with the statement ${JSON.stringify(statement)}` : UNRECORDED
}

/** `file:line:column` of the first frame in the user's own code. Where the stack has none, `statement` says more. */
export const describeSite = (site: Site | undefined, statement?: string): string => {
  if (site instanceof Unrecorded) return describeUnrecorded(site, statement)
  if (!site && !statement) return `${UNRECORDED} (captureSites is off)`
  const frames = site ? framesOf(site) : []
  return (
    frames.find(isUsers) ??
    (statement ? `the statement ${JSON.stringify(statement)}` : (frames[0] ?? "an unknown line"))
  )
}

/** For a loan whose own line was skipped, the line of one of its statements is the next best. */
export const describeLoanSite = (
  site: Site | undefined,
  statementSite: Site | undefined,
  statement?: string
): string => {
  if (!(site instanceof Unrecorded) || !statementSite) return describeSite(site, statement)
  if (statementSite instanceof Unrecorded) return describeSite(site.sample ? site : statementSite, statement)
  const line = framesOf(statementSite).find(isUsers)
  return line ? `${line} (a statement of the loan)` : describeSite(site, statement)
}

/** The frame after that one, if the user's own code has called it. */
export const describeCaller = (site: Site | undefined): string | undefined => {
  const frames = site && !(site instanceof Unrecorded) && !sharedSites.has(site) ? framesOf(site) : []
  const caller = frames[frames.findIndex(isUsers) + 1]
  return isUsers(caller) ? caller : undefined
}
