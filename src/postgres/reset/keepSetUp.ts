import pg from "pg"
import { CannotClean, refuseRows } from "../../session/CannotClean.js"
import type { Link, Run, Statement, WireContext } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import { redact } from "../../sqltext/redact.js"
import { split } from "../../sqltext/split.js"
import { toParameter } from "../compat/internals.js"
import { COMPUTED_NAME, takeSnapshot, toRestore } from "./baseline.js"
import type { Cleaner, SetUpSteps } from "./Cleaner.js"
import { BEGIN, COMMIT } from "../statements/frame.js"
import { type Step, step } from "../protocol/Request.js"
import { reachesCode } from "./reachesCode.js"
import { chooseRepeats, guarded, runInTransaction } from "./repeats.js"
import { readContents, readDefinitions } from "./temporaryTables.js"

/** The set-up's locks are held for the transaction while the session's are released, so that no other session can take one in between. */
const keepingLocks = (locks: ReadonlyArray<string>): Pick<SetUpSteps, "before" | "after"> => {
  const calls = (kind: string): string => locks.map((lock) => `pg_catalog.pg_try_advisory_${kind}${lock}`).join(" AND ")
  // The second step fails if a borrower has released a lock, and another session has it now.
  return locks.length === 0
    ? { before: [], after: [] }
    : { before: [step(`SELECT ${calls("xact_")}`)], after: [step(`SELECT 1 / (${calls("")})::int`)] }
}

/** The statements of a set-up that make settings whose names are known only when they run. */
const computingNames = async (
  run: Run,
  setUp: ReadonlyArray<Statement>,
  classify: Classify,
  routinesMay: boolean
): Promise<Set<string>> => {
  const found = new Set<string>()
  for (const { text } of setUp.flatMap(({ text }) => split(text, "postgres") ?? [])) {
    if (!classify(text).isQuery && !classify(text).callsRoutine) continue
    if (routinesMay ? await reachesCode(run, text, COMPUTED_NAME, true) : new RegExp(COMPUTED_NAME, "i").test(text))
      found.add(text)
  }
  return found
}

/** Has every cleaning bring back what `setUp` has left in the session. Gives the channels that it listens on. */
export const keepSetUp = async (
  run: Run,
  cleaner: Cleaner,
  setUp: ReadonlyArray<Statement>,
  { classify, resetTimeout }: WireContext,
  link: Link
): Promise<ReadonlyArray<string>> => {
  const left = await takeSnapshot(run, setUp)
  if (link === "pooled" && left.locks.length > 0) {
    throw new CannotClean(
      "the connection's set-up takes an advisory lock, which a transaction pooler cannot keep for one client",
      "connect directly for it"
    )
  }
  const wanted = left.mayHaveObjects ? await readDefinitions(run) : new Map<string, string>()
  const contents = wanted.size > 0 ? await readContents(run).catch(refuseRows) : undefined
  const locks = keepingLocks(left.locks)
  const clean = (): void => (cleaner.keepSetUp({ ...locks, prepares: true }), cleaner.owe())
  const computing = await computingNames(run, setUp, classify, left.routinesComputeNames)
  const mayBeNeeded = (text: string): boolean =>
    computing.has(text) || (left.routinesComputeNames && classify(text).callsRoutine)
  const repeats =
    wanted.size === 0 && computing.size === 0 && !setUp.some(({ text }) => mayBeNeeded(text))
      ? (clean(), [])
      : await chooseRepeats(setUp, { run, classify, clean, mayBeNeeded, wanted, filledByRepeats: contents?.notOurs })
  for (const { text } of repeats) computing.delete(text)
  for (const text of computing) {
    throw new CannotClean(
      `"${redact(text, "postgres").trim()}" in the connection's set-up makes settings whose names the pool cannot know, and cannot be repeated without changing data`,
      "change the data in a statement of its own"
    )
  }
  const refills = contents?.refill.length ? [contents.refill] : []
  for (const refill of refills) await runInTransaction(run, refill).catch(refuseRows)

  const { settings } = await takeSnapshot(run, setUp)
  // A table that they read may be locked, and the borrower behind them must not wait for that.
  const deadline = resetTimeout < 2 ** 31 ? [step(`SET LOCAL lock_timeout = ${Math.ceil(resetTimeout)}`)] : []
  // Each has a transaction of its own, so that a guard sees only its locks, and local settings end with it.
  const transactions = [...repeats.map(guarded), ...refills].flatMap((statements): Array<Step> => [
    ...deadline,
    ...statements.map(({ text, values }) => step(text, values?.map(toParameter))),
    COMMIT,
    BEGIN
  ])
  cleaner.keepSetUp({
    before: locks.before,
    after: [
      ...locks.after,
      ...left.channels.map((channel) => step(`LISTEN ${pg.escapeIdentifier(channel)}`)),
      ...(transactions.length > 0 ? [COMMIT, BEGIN, ...transactions] : [])
    ],
    settings: toRestore(left.settings, settings),
    prepares: setUp.some(({ text }) => classify(text).prepares)
  })
  return left.channels
}
