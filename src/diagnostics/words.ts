export const formatMillis = (millis: number): string =>
  millis < 1_000 ? `${Number(millis.toPrecision(millis < 100 ? 2 : 3))} ms` : `${Number((millis / 1_000).toFixed(1))} s`

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`

export const property = (value: unknown, name: string): unknown =>
  (value as Record<string, unknown> | undefined)?.[name]

/** The error for an entry point that needs Effect `version` when the other version is installed. */
export const wrongVersion = (version: 3 | 4): Error => {
  const root = `effect-connection-pool${version === 3 ? "/v4" : ""}`
  const others = ["pg", "mysql2", "sql-pg", "sql-mysql2", "http", "node", "testing"].map((name) => `${root}/${name}`)
  const mismatch = `This entry point is for Effect ${version}, and Effect ${7 - version} is installed`
  return new Error(`${mismatch}. Import from its twin: ${[root, ...others].join(", ")}.`)
}

/** The message alone, without a final full stop. Other fields of a driver's error may hold secrets. */
export const describeError = (error: unknown): string => {
  try {
    if (error instanceof AggregateError && !error.message) return error.errors.map(describeError).join("; ")
    return String(property(error, "message") || error).replace(/\.$/, "")
  } catch {
    return "an error that cannot be shown as text"
  }
}

/** Tests for the error codes of PostgreSQL and MySQL, and for PgBouncer's message. */
const isOutOfSlots = (error: unknown): boolean =>
  /^(53300|ER_CON_COUNT_ERROR|ER_TOO_MANY_USER_CONNECTIONS|ER_USER_LIMIT_REACHED)$/.test(
    String(property(error, "code"))
  ) || /no more connections allowed|too many (clients|connections)/i.test(describeError(error))

/** What to do about a failure to connect, unless its own message says so. */
const remedyFor = (error: unknown): string | undefined => {
  try {
    if (property(error, "namesRemedy")) return undefined
    if (isOutOfSlots(error)) {
      return "The server is out of connection slots. Lower maxSize or the number of instances, give the pools one budget, or put a pooler in between."
    }
  } catch {
    // A value whose fields cannot be read says nothing more.
  }
  return "Check that the server is running, and the address and credentials."
}

export const describeConnectFailure = (error: unknown): string =>
  [`${describeError(error)}.`, remedyFor(error)].filter(Boolean).join(" ")
