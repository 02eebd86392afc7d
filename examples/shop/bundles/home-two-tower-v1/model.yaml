embedding: user_vector
