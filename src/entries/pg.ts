export { QueryError } from "../session/QueryError.js"
export * as PgPool from "../PgPool.js"
export { Pool } from "../Pool.js"
export type { PoolConfig } from "../postgres/poolConfig.js"
