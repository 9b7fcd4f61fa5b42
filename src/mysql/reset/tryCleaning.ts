// Chooses the commands of a connection's cleaning, and proves that they work before the connection is lent.
import type mysql from "mysql2"
import { property } from "../../diagnostics/words.js"
import { CannotClean } from "../../session/CannotClean.js"
import { isRejected, type Link, type Run, succeedsUnless } from "../../session/Wire.js"
import type { Classify } from "../../sqltext/classify.js"
import type { Pipeline } from "../protocol/Pipeline.js"
import { type Assignments, isMariadb, ROLE, setRole, TRACKER, type Variables } from "./baseline.js"
import type { Cleaner, CleaningCommands } from "./Cleaner.js"

/** A connection that is being made ready for its first loan. */
export interface NewConnection {
  readonly run: Run
  readonly client: mysql.Connection
  readonly pipeline: Pipeline
  readonly cleaner: Cleaner
  readonly classify: Classify
  readonly link: Link
}

/** A user variable that is set just before a reset. If it is gone afterwards, the reset has worked. */
const MARK = "@effect_connection_pool"
/** Sets the mark, and overwrites `FOUND_ROWS()`, which a reset leaves as it was. */
const SET_MARK = `SELECT 1 INTO ${MARK}`
/** MariaDB's reset keeps the texts that its profiler has recorded. It trims them after each statement that it records. */
const FORGET_PROFILES = ["SET profiling = 1, profiling_history_size = 0", "DO 0", "SET profiling = 0"]
const DEFAULT_GROUP = "SET RESOURCE GROUP USR_default"
/** The server is going down, or somebody has killed the statement or the session. */
const interruptions = new Set<unknown>([1053, 1317, 1927])

/** The server, or a proxy, has said no to one of the pool's commands, and would do so again. */
export const isRefusal = (error: unknown): boolean => {
  const errno = property(isRejected(error) ? property(error, "cause") : error, "errno")
  return typeof errno === "number" && errno > 0 && !interruptions.has(errno)
}

const isAccepted = succeedsUnless(isRefusal)

/** It also restores the role and the resource group. A reset keeps both, and a stored function can change either. */
const fullCleaning = async (
  { pipeline, cleaner }: NewConnection,
  variables: Variables,
  assignments: ReadonlyArray<string>
): Promise<CleaningCommands> => {
  const encode = (texts: ReadonlyArray<string>): Array<Buffer> => texts.map((sql) => pipeline.encode(sql))
  const tracker = variables.has(TRACKER) ? [`@@session.${TRACKER} = 1`] : []
  const hasGroups = !isMariadb(variables) && (await isAccepted(pipeline.ask(pipeline.encode(DEFAULT_GROUP))))
  const first = [...(variables.has(ROLE) ? [setRole(variables)] : []), ...(hasGroups ? [DEFAULT_GROUP] : [])]
  const restore = encode([...first, `SET ${[...assignments, ...tracker].join(", ")}`])
  if (!cleaner.canPipeline) return { kind: "full", restore, setsGroup: hasGroups }
  return {
    kind: "full",
    setsGroup: hasGroups,
    before: encode([SET_MARK]),
    beforeIfChanged: encode([...(isMariadb(variables) ? FORGET_PROFILES : []), SET_MARK]),
    restore
  }
}

/**
 * Sets the mark, cleans, and looks for the mark. Some proxies answer a reset without passing it on. Others take a SET
 * that they do not understand, and then refuse the next query.
 */
const prove = async ({ run, pipeline, cleaner }: NewConnection, commands: CleaningCommands): Promise<void> => {
  cleaner.use(commands)
  const inOneRoundTrip = cleaner.canPipeline && commands.kind === "full"
  const marked = pipeline.ask(pipeline.encode(inOneRoundTrip ? SET_MARK : `SET ${MARK} = 1`))
  if (!inOneRoundTrip) await marked
  const cleaned = cleaner.reset()
  if (!inOneRoundTrip) await cleaned
  const looked = run({ text: `SELECT ${MARK} LIMIT 1` })
  // After a failure the minimal cleaning is tried, and no reply may still be on its way then.
  await Promise.allSettled([marked, cleaned, looked])
  const [, , [row]] = await Promise.all([marked, cleaned, looked])
  if (row?.[0] !== null) throw new CannotClean("the server answers COM_RESET_CONNECTION, but keeps the session")
}

/** Gives the cleaner the full cleaning, or the minimal one behind a proxy and where a part of the full one is refused. */
export const tryCleaning = async (
  connection: NewConnection,
  variables: Variables,
  { chosen, all }: Assignments
): Promise<CleaningCommands> => {
  if (connection.link === "direct") {
    const full = await fullCleaning(connection, variables, all)
    if (await isAccepted(prove(connection, full))) return full
  }
  const restore = [connection.pipeline.encode(`SET ${chosen.join(", ")}`)]
  const minimal: CleaningCommands = { kind: "minimal", restore }
  await prove(connection, minimal)
  return minimal
}
