export const formatMillis = (millis: number): string =>
  millis < 1_000 ? `${Number(millis.toPrecision(millis < 100 ? 2 : 3))} ms` : `${Number((millis / 1_000).toFixed(1))} s`

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? "" : "s"}`

export const property = (value: unknown, name: string): unknown =>
  (value as Record<string, unknown> | undefined)?.[name]

/** For an entry point that is for Effect `version`, beside the other one. */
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
