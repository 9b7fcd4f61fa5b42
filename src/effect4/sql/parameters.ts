// sql-pg 4 exports its codecs, but not its choice of one for a JavaScript value. test/sql/effect4.test.ts compares the two.
import * as PgTypes from "@effect/sql-pg/PgTypes"
import { Result } from "effect"

const { OID } = PgTypes
/** Sent as text, so that the server takes it for whatever the statement needs. */
const UNTYPED = 0

const typed = (oid: number, value: unknown): PgTypes.Parameter => ({
  [PgTypes.ParameterTypeId]: PgTypes.ParameterTypeId,
  oid,
  value
})

const refuse = (message: string): never => {
  throw new PgTypes.CodecError({ message })
}

const isInterval = (value: object): boolean =>
  Reflect.ownKeys(value).map(String).sort().join() === "days,microseconds,months"

const scalar = (value: unknown): PgTypes.Parameter => {
  if (typeof value === "string" || value === null || value === undefined) return typed(UNTYPED, value ?? null)
  if (typeof value === "number") {
    if (!Number.isSafeInteger(value)) return typed(OID.float8, value)
    return (value | 0) === value ? typed(OID.int4, value) : typed(OID.int8, BigInt(value))
  }
  if (typeof value === "boolean") return typed(OID.bool, value)
  if (typeof value === "bigint") return typed(OID.int8, value)
  if (PgTypes.isParameter(value)) return value
  if (value instanceof Date) return typed(OID.timestamptz, value)
  if (value instanceof Uint8Array || value instanceof Int8Array) {
    return typed(OID.bytea, Buffer.from(value.buffer, value.byteOffset, value.byteLength))
  }
  if (typeof value === "object" && isInterval(value)) return typed(OID.interval, value)
  return refuse(`A parameter of type ${typeof value} has no PostgreSQL type. Wrap it in sql.json, or in one of PgTypes`)
}

const quoted = (item: unknown): string => (item === null ? "NULL" : `"${(item as string).replace(/["\\]/g, "\\$&")}"`)

export const toParameter = (value: unknown, registry: PgTypes.Registry | undefined): PgTypes.Parameter => {
  if (!Array.isArray(value)) return scalar(value)
  const items = Array.from(value, (item) => (Array.isArray(item) ? typed(UNTYPED, item) : scalar(item)))
  const values = items.map((item) => item.value)
  if (values.some((item) => Array.isArray(item))) refuse("An array parameter cannot hold arrays")
  if (items.every(({ oid }) => oid === UNTYPED)) return typed(UNTYPED, `{${values.map(quoted).join()}}`)
  // Beside typed items a string counts as text, and null goes with anything.
  const oids = new Set(items.flatMap(({ oid, value }) => (oid !== UNTYPED ? oid : value === null ? [] : OID.text)))
  if (oids.size > 1) refuse("The items of an array parameter are of different types")
  return Result.getOrThrow(PgTypes.array(values, [...oids][0]!, registry))
}
