// With pg's own exports, so that an import of several names can be moved here whole.
export * from "pg"
export * as PgPool from "../../PgPool.js"
export { Pool } from "../../Pool.js"
export { findConnectionPoolError } from "../../pool/errors.js"
export type { Logger } from "../../promise/ownPool.js"
export type { PoolConfig } from "../../promise/pgConfig.js"
export { QueryError } from "../../session/QueryError.js"
